// A report's words and tables, which the terminal, Markdown and HTML forms share. Nothing here is escaped.
#pragma once

#include <string>
#include <vector>

#include "evaluation/report.h"
#include "evaluation/text.h"

namespace bitfold {

// As "Passed", or "Failed: no model was written".
std::string verdict_of(const Report& report);
// What accuracy was measured on, or that it was not.
std::string measurement_of(const Report& report);

Table models_table(const Report& report);
Table checks_table(const CandidateReport& candidate);
Table outputs_table(const Comparison& comparison);
Table task_table(const Comparison& comparison);
Table changed_samples_table(const Comparison& comparison);
Table input_ranges_table(const Comparison& comparison);
Table worst_layers_table(const CandidateReport& candidate);
Table layers_table(const std::vector<LayerReport>& layers);
Table hashes_table(const Report& report);
Table settings_table(const Report& report);

}  // namespace bitfold
