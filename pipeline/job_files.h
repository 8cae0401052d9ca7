// What the jobs share: reading their models and placing their outputs.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "converter/output_files.h"
#include "graph/target.h"
#include "pipeline/jobs.h"

namespace bitfold {

// The job's model, cut and shaped, but not optimized.
Graph read_job_model(const Job& job);
// Optimizes for our runtime, unless `path` is a .bfm: that runs as it was written, as an embedded runtime would run it.
Graph ready_to_run(Graph graph, const std::filesystem::path& path);
// The candidate of a comparison, cut, shaped and optimized as the reference is.
Graph load_candidate(const Job& job);
// Of `load_model`.
Session open_session(const Job& job);
// A copy that is optimized for `target`. Failures name the job's model.
Graph optimized_for(const Job& job, Graph graph, const Target& target);

// A model may be several files, and may have a checkpoint.
std::vector<std::filesystem::path> files_of_model(const std::filesystem::path& model,
                                                  const std::filesystem::path& checkpoint = {});
ModelFacts model_facts(const std::filesystem::path& model, const std::filesystem::path& checkpoint = {});

// The target of each of the job's outputs.
std::vector<const Target*> output_targets(const Job& job);

// Fails if an output cannot be written, is given twice, or is an input. Returns the inputs, for OutputFiles.
std::vector<std::filesystem::path> check_job_outputs(const Job& job);

// Adds a model to `files`, and gives its path, target and size.
CandidateReport write_output(const Job& job, const Graph& graph, const std::filesystem::path& path,
                             const Target& target, OutputFiles& files);

void tell(const Job& job, const std::string& message);
void show_progress(const Job& job, std::string_view stage, size_t done, size_t total);

// File names for one .npz per sample, which sort in the samples' order.
std::vector<std::string> sample_file_names(const SampleSource& samples);
// The bytes of a .npz.
std::string npz_of(const NamedSample& sample);

// A warning, if the job has image options and none of its data is images.
std::vector<std::string> unused_image_options(const Job& job);

}  // namespace bitfold
