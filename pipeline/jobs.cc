#include "pipeline/jobs.h"

#include <fmt/format.h>

#include "converter/converter.h"
#include "converter/export/export.h"
#include "converter/output_files.h"
#include "evaluation/layers.h"
#include "evaluation/text.h"
#include "pipeline/job_files.h"
#include "pipeline/judge.h"
#include "pipeline/options.h"
#include "runtime_min/threads.h"

namespace bitfold {
namespace {

// The reference's inputs, with the dimensions that only the candidate fixes.
Graph shared_inputs(const Graph& reference, const Graph& candidate) {
  const ModelPairing pairing(reference, candidate);
  Graph inputs;
  for (size_t i = 0; i < reference.inputs.size(); ++i) {
    const Value& input = reference[reference.inputs[i]];
    const std::optional<Shape>& other = candidate[candidate.inputs[pairing.candidate_input(i)]].shape;
    std::optional<Shape> shape = input.shape ? input.shape : other;
    for (size_t axis = 0; other && other->size() == shape->size() && axis < shape->size(); ++axis) {
      if ((*shape)[axis] == kFreeDim) (*shape)[axis] = (*other)[axis];
    }
    inputs.add_input(input.name, input.dtype, shape);
  }
  return inputs;
}

// Calls `take` with each sample's outputs, in order.
void run_samples(const Job& job, const Session& session, const SampleSource& samples,
                 const std::function<void(size_t, const NamedSample&)>& take) {
  for_each_in_order(samples.size(), [&](size_t index) {
    const std::vector<Tensor> inputs = samples.load(index);
    return [&, index, outputs = in_context(samples.name(index), [&] { return session.run(inputs); })] {
      in_context(samples.name(index), [&] { take(index, name_outputs(session.graph(), outputs)); });
      show_progress(job, "Running", index + 1, samples.size());
    };
  });
}

void run_into_arrays(const Job& job, const Session& session, const SampleSource& samples, OutputFiles& files) {
  std::ostream& file = files.open(job.outputs[0]);
  NpzWriter arrays;
  run_samples(job, session, samples, [&](size_t, const NamedSample& outputs) {
    try {
      for (const NamedTensor& output : outputs) arrays.append_row(output.name, output.tensor);
    } catch (const InputError& error) {
      fail("{}; give -o a folder, to get one .npz per sample", error.what());
    }
  });
  arrays.write(file);
}

void run_into_folder(const Job& job, const Session& session, const SampleSource& samples, OutputFiles& files) {
  const std::filesystem::path& folder = job.outputs[0];
  std::error_code error;
  require(std::filesystem::is_directory(folder, error) ||
              (!std::filesystem::exists(folder, error) && extension_of(folder) != ".npy"),
          "{}: the output is a .npz file or a folder", folder.string());
  const std::vector<std::string> names = sample_file_names(samples);
  run_samples(job, session, samples,
              [&](size_t index, const NamedSample& outputs) { files.write(folder / names[index], npz_of(outputs)); });
}

}  // namespace

JobResult convert_job(const Job& job) {
  require(!job.outputs.empty(), "give the file to write with -o");
  const std::vector<const Target*> targets = output_targets(job);
  const Graph model = read_job_model(job);
  OutputFiles files(check_job_outputs(job));
  Report report{.command = "convert", .reference = model_facts(job.model, job.checkpoint)};
  for (size_t i = 0; i < targets.size(); ++i) {
    const Graph graph = optimized_for(job, model, *targets[i]);
    CandidateReport& written =
        report.candidates.emplace_back(write_output(job, graph, job.outputs[i], *targets[i], files));
    written.layers = describe_layers(graph);
    written.precision = summarize_precision(written.layers);
  }
  return publish_report(job, std::move(report), files);
}

JobResult compare_job(const Job& job) {
  require(!job.candidate.empty(), "give two models: the reference and the candidate");
  require(!job.data.empty(), "give the samples to compare on with --data");
  Graph reference = load_model(job);
  const Graph candidate = load_candidate(job);
  OutputFiles files(check_job_outputs(job));
  const auto samples = open_data(job.data, shared_inputs(reference, candidate), job.images);
  Judge judge(job, samples.get(), spread_evenly(samples->size(), samples->size()));
  judge.set_reference(std::move(reference));

  Report report{.command = "compare",
                .candidates = {{model_facts(job.candidate)}},
                .measured_on = counted(samples->size(), "sample")};
  judge.examine(candidate, report.candidates[0]);
  judge.complete(report);
  return publish_report(job, std::move(report), files);
}

JobResult run_model_job(const Job& job) {
  require(job.outputs.size() == 1, "give one -o: a .npz file or a folder");
  require(!job.data.empty(), "give the samples to run on with --data");
  const Session session = open_session(job);
  const auto samples = open_data(job.data, session.graph(), job.images);
  for (const std::string& warning : unused_image_options(job)) tell(job, "warning: " + warning);
  OutputFiles files(job_inputs(job));
  (extension_of(job.outputs[0]) == ".npz" ? run_into_arrays : run_into_folder)(job, session, *samples, files);
  files.commit();
  return {.text = fmt::format("Wrote the outputs for {} to {}\n", counted(samples->size(), "sample"),
                              printable(job.outputs[0].string()))};
}

JobResult run_job(const Job& job) {
  require(!job.model.empty(), "give a model");
  require(!job.images.letterbox || job.images.short_side == 0, "give --resize or --letterbox, not both");
  if (job.threads > 0) set_thread_count(job.threads);
  switch (job.command) {
    case Command::Convert: return convert_job(job);
    case Command::Quantize: return quantize_job(job);
    case Command::Compare: return compare_job(job);
    case Command::Run: return run_model_job(job);
    case Command::Bench: return bench_job(job);
    case Command::Inspect: return inspect_job(job);
  }
  throw std::logic_error("unknown command");
}

std::string_view bitfold_version() { return BITFOLD_VERSION; }

}  // namespace bitfold
