// The command line of `attnc`: its flags, its help and its exit codes.
#include "runtime/Notice.h"
#include "tools/attnc/commands/Commands.h"
#include "tools/attnc/flags/GraphSource.h"
#include "tools/attnc/flags/ServingOptions.h"
#include "tools/attnc/report/Messages.h"

#include <CLI/CLI.hpp>
#include <fmt/ranges.h>

#include <csignal>

namespace attnc::cli {
namespace {

enum ExitCode : std::uint8_t {
  kSuccess = 0,
  kFailure = 1,
  kUsage = 2,
  kCheckFailed = 3,
  kInterrupted = 130
};

/// Declares one group of a command's flags. Values are read by attnc's own parsers, whose messages
/// name the way out.
class Flags {
public:
  using Text = const std::string&;

  Flags(CLI::App& command, std::string group) : command_(command), group_(std::move(group)) {}

  /// Flags that describe a standard graph. Each adds itself to `graph.given` when it is read.
  Flags(CLI::App& command, std::string group, GraphOptions& graph, GivenFlag::Kind kind)
      : command_(command), group_(std::move(group)),
        onGiven_([&graph, kind](Text flag) { graph.given.push_back({flag, kind}); }) {}

  CLI::Option* add(Text flag, Text value, Text help, const std::function<void(Text)>& read) {
    const auto take = [=, onGiven = onGiven_](Text given) { onGiven(flag), read(given); };
    return command_.add_option_function<std::string>(flag, take, help)
        ->type_name(value)
        ->group(group_);
  }

  template <typename T> CLI::Option* text(Text flag, Text value, T& target, Text help) {
    return add(flag, value, help, [&target](Text given) { target = given; });
  }

  template <typename T, typename Parse>
  CLI::Option* parsed(Text flag, Text value, T& target, Parse parse, Text help) {
    return add(flag, value, help, [=, &target](Text given) { target = parse(flag, given); });
  }

  void size(Text flag, Size& target, Text help) { parsed(flag, "N", target, parseSize, help); }

  /// `names` spell the enumerators from `first` on.
  template <typename T, typename Enum>
  CLI::Option* choice(Text flag, T& target, Enum first, const std::vector<std::string_view>& names,
                      Text help) {
    return add(flag, fmt::to_string(fmt::join(names, "|")), help, [=, &target](Text given) {
      target = static_cast<Enum>(static_cast<std::size_t>(first) + parseChoice(flag, given, names));
    });
  }

  /// NAME=VALUE pairs, with commas between them or with the flag repeated.
  template <typename T, typename Parse>
  void assignments(Text flag, Text value, Assignments<T>& target, Parse parse, Text help) {
    add(flag, value, help,
        [=, &target](Text given) {
          for (const auto& [name, text] : parseAssignments(flag, given))
            assign(target, name, parse(fmt::format("{} {}", flag, printable(name)), text));
        })
        ->delimiter(',')
        ->multi_option_policy(CLI::MultiOptionPolicy::Join);
  }

  template <typename T> CLI::Option* toggle(Text flag, T& target, bool value, Text help) {
    const auto take = [=, &target, onGiven = onGiven_] { onGiven(flag), target = value; };
    return command_.add_flag_callback(flag, take, help)->disable_flag_override()->group(group_);
  }

  /// `--name` and `--no-name`.
  void either(Text name, std::optional<bool>& target, Text help, Text helpForNo) {
    CLI::Option* yes = toggle("--" + name, target, true, help);
    toggle("--no-" + name, target, false, helpForNo)->excludes(yes);
  }

  template <typename T> static void assign(Assignments<T>& target, Text name, T value) {
    if (std::ranges::count(target, name, &std::pair<std::string, T>::first) != 0)
      refuse("'{}' is set twice; drop one", printable(name));
    target.emplace_back(name, std::move(value));
  }

private:
  CLI::App& command_;
  std::string group_;
  std::function<void(Text flag)> onGiven_ = [](Text) {};
};

void addVariantFlags(CLI::App& command, GraphOptions& graph) {
  Flags flags(command, "Variants of the standard graph", graph, GivenFlag::Kind::Variant);
  flags.parsed("--window", "L,R", graph.window, parseWindow,
               "Keys seen before a query's own and after it; -1 is all");
  flags.size("--chunk", graph.chunk, "A query sees only its own chunk of this many keys");
  flags.text("--mask", "FORMULA", graph.direct.maskFormula,
             "Where a key is visible, over b h i j M N: 'j <= i and i - j < 1024'");
  flags
      .choice("--rope", graph.rope, Rotary::Half, {"half", "interleaved"},
              "Rotary embedding of Q and K, from the inputs cos and sin")
      ->expected(0, 1)
      ->default_str("half");
  flags.size("--rope-dim", graph.direct.rotarySize,
             "The leading columns that it rotates (as --head-dim)");
  flags.parsed("--softcap", "X", graph.softCap, parseNumber,
               "Scores become X * tanh(s / X); 0 is no cap");
  flags.parsed("--dropout", "P", graph.direct.dropout, parseUnlessZero,
               "Drop this share of the weights, by the input seed");
  flags.either("alibi", graph.alibi, "Lower scores by distance, times the input slopes",
               "Don't, although --model does");
  flags.text("--score", "FORMULA", graph.direct.scoreFormula,
             "The new score, over s b h i j M N: '30 * tanh(s / 30)'");
  flags.either("sinks", graph.sinks, "Add each head's score from the input sinks to its softmax",
               "Don't, although --model does");
}

void addServingFlags(CLI::App& command, GraphOptions& graph) {
  Flags flags(command, "Serving", graph, GivenFlag::Kind::Serving);
  ServingOptions& serving = graph.serving;
  flags.toggle("--decode", serving.decode, true,
               "The last --seq tokens (1) attend causally to a cache of up to --kv-seq keys");
  flags.size("--page-size", serving.pageSize, "The cache is a pool of pages of this many keys");
  flags.size("--topk", serving.topK,
             "Each query sees this many keys, which its list chooses from a pool of --kv-seq");
  flags.toggle("--varlen", serving.varlen, true,
               "Requests are packed end to end; --seq and --kv-seq are the longest");
  flags.toggle("--append", serving.append, true, "First write k_new and v_new into the cache");
  flags.parsed("--kv-dtype", "fp8|e4m3|e5m2|int8|int6|int4", serving.type, parseCacheType,
               "How keys and values are stored; fp8 is e4m3 (as --dtype)");
  flags.parsed("--kv-scales", "none|tensor|head|token|N", serving.scales, parseCacheScales,
               "What shares a scale (tensor for fp8, token for int8, 32 codes for int6 and int4)");
  flags.choice("--kv-scale-dtype", serving.scaleType, DType::F16, {"f16", "bf16", "f32"},
               "Type of the scales (f16 for groups of codes, else f32)");
  flags.either("latent", serving.latent,
               "Absorbed MLA: the values are the first --v-dim (512) of the keys' --head-dim (576)",
               "Don't, although --model has MLA, and decodes or chooses its keys");
  flags.toggle("--key-weights", graph.direct.returnsKeyWeights, true,
               "Also return each key's attention weight, summed over the queries");
  flags.toggle("--batch-invariant", graph.direct.isBatchInvariant, true,
               "A request's result has the same bits in any batch");
}

void add8BitFlags(CLI::App& command, GraphOptions& graph) {
  Flags flags(command, "8-bit arithmetic", graph, GivenFlag::Kind::Serving);
  ServingOptions& serving = graph.serving;
  flags.toggle("--fp8", serving.fp8, true, "Q, K and V are e4m3, with scales as --kv-scales says");
  flags.size("--scale-block", serving.scaleBlock, "With --fp8, this many tokens share a scale");
  flags.toggle("--int8-qk", graph.direct.hasInt8Products, true,
               "Quantize Q and K to int8, and multiply those");
}

void addGraphFlags(CLI::App& command, GraphOptions& graph, DefaultSizes defaults) {
  const std::string group = "The standard graph";
  Flags flags(command, group, graph, GivenFlag::Kind::Variant);
  Flags arguments(command, group, graph, GivenFlag::Kind::Argument);
  flags.text("--model", "PATH", graph.model,
             "A Hugging Face config.json, or its folder; other flags override it");
  flags.text("--layer", "N|KIND", graph.layer,
             "One layer of --model, from 0, or one kind such as sliding or full (every kind)");
  arguments.size("--batch", graph.batch, "Batch size (1)");
  arguments.size("--heads", graph.heads, fmt::format("Query heads ({})", defaults.heads));
  arguments.size("--kv-heads", graph.kvHeads, "Key and value heads (as --heads)");
  arguments.size("--seq", graph.seq, fmt::format("Queries; 8k is 8192 ({})", defaults.seq));
  arguments.size("--kv-seq", graph.kvSeq, "Keys (as --seq)");
  flags.size("--head-dim", graph.headDim,
             fmt::format("Size of a query or key, up to {} (128)", kMaxHeadSize));
  flags.size("--v-dim", graph.valueDim, "Size of a value (as --head-dim)");
  flags.parsed("--dtype", "bf16|f16|f32", graph.type, parseType,
               "Type of Q, K, V and the output (bf16)");
  flags.either("causal", graph.causal, "Hide each query's later keys",
               "Don't, although --model is a decoder");
  flags.choice("--causal-align", graph.alignment, Causal::TopLeft, {"top-left", "bottom-right"},
               "Where a causal mask's diagonal starts when the lengths differ (top-left; "
               "bottom-right with a cache or --varlen)");
  arguments.parsed("--scale", "X", graph.scale, parseNumber,
                   "Factor on the scores (1 / sqrt(head-dim))");
  flags.toggle("--lse", graph.direct.returnsLse, true, "Also return each row's log-sum-exp");
  addVariantFlags(command, graph);
  addServingFlags(command, graph);
  add8BitFlags(command, graph);
}

void addKernelFlags(Flags& flags, GraphOptions& graph, CompileOptions& compile) {
  flags.text("GRAPH", "FILE", graph.file,
             "A graph or any dump, or - for standard input; in place of the standard graph");
  const auto addField = [&](const std::string& flag, const std::string& field,
                            const std::string& help) {
    flags.add(flag, "N", help, [=, &compile](const std::string& given) {
      addScheduleFields(compile, fmt::format("{}={}", field, parseSize(flag, given)));
    });
  };
  addField("--block-m", "blockM", "Queries in a block (chosen for the GPU)");
  addField("--block-n", "blockN", "Keys in a block (chosen)");
  addField("--stages", "stages", "Depth of the pipeline of loads (chosen)");
  flags
      .add("--schedule", "FIELD=VALUE,...",
           "Fix any fields of the schedule; a semicolon starts those of the next kernel",
           [&compile](const std::string& given) { addScheduleFields(compile, given); })
      ->delimiter(',')
      ->multi_option_policy(CLI::MultiOptionPolicy::Join);
  flags.toggle("--line-info", compile.lineInfo, true, "Add line information for Nsight Compute");
}

void addCompileFlags(CLI::App& command, GraphOptions& graph, CompileOptions& compile) {
  Flags flags(command, "Compiling");
  flags.text("--gpu", "NAME", compile.gpu,
             "A name from `attnc gpus`, an architecture such as sm_90, or auto (auto)");
  addKernelFlags(flags, graph, compile);
  flags.text("--dump-dir", "DIR", compile.dumpFolder,
             "Write the IR after every pass, then the CUDA and the PTX");
}

void addBackwardFlags(Flags& flags, BackwardOptions& backward) {
  flags.toggle("--backward", backward.ofQkv, true, "The kernels for the gradients of q, k and v");
  flags.text("--gradients", "NAMES", backward.gradients,
             "The same for these inputs, such as q,k,v,sinks");
  flags.toggle("--deterministic", backward.deterministic, true,
               "Gradients that repeat bit for bit, as a forward pass always does");
}

void addBundle(CLI::App& app, BundleOptions& options) {
  CLI::App& command =
      *app.add_subcommand("bundle", "Precompile kernels into one file, to run without NVRTC");
  Flags flags(command, "Options");
  flags.text("-o,--output", "FILE", options.output, "Where to write it");
  flags
      .text("--gpu", "NAME,...", options.compile.gpu,
            "Names from `attnc gpus`, architectures such as sm_90, or auto (auto)")
      ->delimiter(',')
      ->multi_option_policy(CLI::MultiOptionPolicy::Join);
  command.add_option("--from", options.from, "A list that ATTNC_RECORD wrote, or another bundle")
      ->type_name("FILE")
      ->allow_extra_args(false);
  flags.toggle("--all-lengths", options.allLengths, true,
               "Every length class, and not only those of --from, --seq and --kv-seq");
  addBackwardFlags(flags, options.backward);
  flags.text("--list", "FILE", options.list, "Check a bundle, and print what it holds");
  Flags compiling(command, "Compiling");
  addKernelFlags(compiling, options.graph, options.compile);
  addGraphFlags(command, options.graph, kSizesToCompile);
  command.callback([&] {
    if (!options.list) return bundleCommand(options);
    if (command.parse_order().size() > 1) refuse("--list takes no other flags; drop them");
    bundleListCommand(*options.list);
  });
}

void addEmit(CLI::App& app, EmitOptions& options) {
  CLI::App& command = *app.add_subcommand("emit", "Compile a graph to CUDA, PTX or a cubin");
  Flags flags(command, "Options");
  flags.choice("--format", options.format, Format::Cuda, {"cuda", "ptx", "cubin", "plan"},
               "What to write; a plan says in JSON how to launch the others (cuda)");
  flags.toggle("--launcher", options.launcher, true,
               "Add a C function that launches the kernels, and write its header beside -o");
  flags.text("--name", "NAME", options.name, "Of that function and its header (that of -o)");
  addBackwardFlags(flags, options.backward);
  flags.text("-o,--output", "FILE", options.output, "Where to write it (standard output)");
  addCompileFlags(command, options.graph, options.compile);
  addGraphFlags(command, options.graph, kSizesToCompile);
  command.callback([&options] { emitCommand(options); });
}

void addExplain(CLI::App& app, ExplainOptions& options) {
  CLI::App& command =
      *app.add_subcommand("explain", "Say what the compiler does with a graph, and why");
  Flags flags(command, "Options");
  flags.toggle("--ir", options.ir, true, "Also print each pass's IR, with its changes marked");
  flags.toggle("--json", options.json, true, "Print JSON in place of text");
  flags.text("--html", "FILE", options.html, "Write one self-contained page in place of text");
  addBackwardFlags(flags, options.backward);
  addCompileFlags(command, options.graph, options.compile);
  addGraphFlags(command, options.graph, kSizesToCompile);
  command.callback([&options] { explainCommand(options); });
}

void addGraph(CLI::App& app, EmitOptions& options) {
  CLI::App& command = *app.add_subcommand("graph", "Print the unfused graph, to edit");
  Flags(command, "Options")
      .text("-o,--output", "FILE", options.output, "Where to write it (standard output)");
  addGraphFlags(command, options.graph, kSizesToCompile);
  command.callback([&options] { graphCommand(options.graph, options.output); });
}

void addInputFlags(Flags& flags, RunOptions& options) {
  flags.text("--inputs", "FILE", options.inputs,
             "A safetensors file with the graph's inputs, by name (random)");
  flags.parsed("--seed", "N", options.seed, parseSeed, "Seed of the random inputs (0)");
  flags.assignments("--size", "NAME=N,...", options.symbols, parseSize,
                    "Values of the graph's symbols (its hints)");
  flags.assignments("--scalar", "NAME=X,...", options.scalars, parseNumber,
                    "Values of the graph's scalars (their defaults)");
}

void addRun(CLI::App& app, RunOptions& options, ExitCode& exitCode) {
  CLI::App& command = *app.add_subcommand(
      "run", "Run a graph on the GPU, or on the interpreter where there is none");
  Flags flags(command, "Options");
  addInputFlags(flags, options);
  flags.text("-o,--output", "FILE", options.output,
             "Write the outputs, and any updated cache, as safetensors");
  flags.choice("--device", options.device, Device::Auto, {"auto", "cpu", "cuda"},
               "Where to run; cpu is the interpreter (auto)");
  flags.choice("--stage", options.stage, Stage::Graph, {"1", "2", "3", "4"},
               "Interpret the unfused, fused, tiled or scheduled IR (4)");
  flags.toggle("--no-work-limit", options.noWorkLimit, true,
               "Let the interpreter take on a problem of any size");
  CLI::Option* check = flags.toggle("--check", options.check, true,
                                    "Compare with the unfused graph on the interpreter");
  flags.text("--reference", "FILE", options.reference, "The unfused graph to check against")
      ->needs(check);
  flags
      .add("--tolerance", "X",
           "Relative error allowed; a row may have 4 times as much (0.008 for bf16, 0.001 for f16, "
           "0.02 for INT8, 0.04 for FP8)",
           [&options](const std::string& given) {
             options.tolerance = parseNumber("--tolerance", given);
             if (options.tolerance < 0) refuse("--tolerance is negative; give a number from 0 up");
           })
      ->needs(check);
  addCompileFlags(command, options.graph, options.compile);
  addGraphFlags(command, options.graph, kSizesToRun);
  command.callback([&] { exitCode = runCommand(options) ? kSuccess : kCheckFailed; });
}

void addBench(CLI::App& app, BenchOptions& options) {
  CLI::App& command =
      *app.add_subcommand("bench", "Time a graph on the GPU, and say what bounds it");
  Flags flags(command, "Options");
  flags.toggle("--json", options.json, true, "Print JSON in place of text");
  flags.parsed("--price-per-hour", "X", options.pricePerHour, parseNumber,
               "What the GPU costs, for the cost of a million tokens");
  flags.size("--samples", options.samples, "Calls to time (a second's worth, from 100 to 2000)");
  addInputFlags(flags, options.run);
  addBackwardFlags(flags, options.backward);
  addCompileFlags(command, options.run.graph, options.run.compile);
  addGraphFlags(command, options.run.graph, kSizesToRun);
  command.callback([&options] { benchCommand(options); });
}

void addTune(CLI::App& app, TuneOptions& options, ExitCode& exitCode) {
  CLI::App& command =
      *app.add_subcommand("tune", "Time schedules on the GPU, and keep the fastest for later");
  Flags flags(command, "Options");
  flags.toggle("--json", options.json, true, "Print JSON in place of text");
  flags.toggle("--dry-run", options.isDryRun, true, "Time them, and keep nothing");
  flags.size("--candidates", options.candidates, "Schedules to try, with the default (16)");
  flags.parsed("--seconds", "X", options.secondsEach, parseNumber,
               "How long to time each candidate (0.1)");
  flags.parsed("--tolerance", "X", options.run.tolerance, parseNumber,
               "Relative error allowed against the default (0.016 for bf16, 0.002 for f16)");
  addInputFlags(flags, options.run);
  addBackwardFlags(flags, options.backward);
  Flags compiling(command, "Compiling");
  compiling.text("--gpu", "NAME", options.run.compile.gpu,
                 "Whose schedules to try on this machine's GPU (auto)");
  addKernelFlags(compiling, options.run.graph, options.run.compile);
  addGraphFlags(command, options.run.graph, kSizesToRun);
  command.callback([&] { exitCode = tuneCommand(options) ? kSuccess : kInterrupted; });
}

void addReports(CLI::App& app) {
  app.add_subcommand("gpus", "List the GPUs that attnc knows")->callback(gpusCommand);
  CLI::App& cache = *app.add_subcommand("cache", "Show or empty the cache of compiled kernels");
  cache.require_subcommand(1);
  cache.add_subcommand("list", "List the entries, most recently used first")
      ->callback(cacheListCommand);
  cache.add_subcommand("clear", "Remove every entry")->callback(cacheClearCommand);
  cache.add_subcommand("path", "Print the cache's folder")->callback(cachePathCommand);
  app.add_subcommand("doctor", "Report on the driver, NVRTC, the GPU and the cache")
      ->callback(doctorCommand);
}

ExitCode dispatch(int argc, char** argv) {
  CLI::App app("attnc compiles attention, written as unfused math, to fast GPU kernels.", "attnc");
  app.set_version_flag("--version", std::string("attnc ") + ATTNC_VERSION);
  app.require_subcommand(1);
  app.footer("Example: attnc emit --gpu h100 --heads 32 --kv-heads 8 --causal --format ptx");

  ExitCode exitCode = kSuccess;
  EmitOptions emit;
  ExplainOptions explain;
  RunOptions run;
  BenchOptions bench;
  TuneOptions tune;
  BundleOptions bundle;
  addEmit(app, emit);
  addGraph(app, emit);
  addExplain(app, explain);
  addRun(app, run, exitCode);
  addBench(app, bench);
  addTune(app, tune, exitCode);
  addBundle(app, bundle);
  addReports(app);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return static_cast<ExitCode>(app.exit(error));
    const std::vector<std::string> unknown = app.remaining(/*recurse=*/true);
    const std::vector<CLI::App*> commands = app.get_subcommands();
    fmt::print(stderr, "attnc: error: {}; see `attnc {}--help`\n",
               unknown.empty() ? error.what()
                               : fmt::format("unexpected argument '{}'", printable(unknown[0])),
               commands.empty() ? "" : commands[0]->get_name() + " ");
    return kUsage;
  }
  return exitCode;
}

} // namespace
} // namespace attnc::cli

int main(int argc, char** argv) {
  using namespace attnc::cli;
  std::signal(SIGXFSZ, SIG_IGN); // a file size limit is then a write error like any other
  attnc::setNoticeHandler(note);
  std::string message;
  try {
    return dispatch(argc, argv);
  } catch (const std::bad_alloc&) {
    message = "out of memory; try a smaller problem";
  } catch (const std::exception& error) {
    message = error.what();
  }
  // A diagnostic of the compiler starts with its place in the user's file.
  const bool hasPlace = message.find(": error: ") != std::string::npos;
  std::fprintf(stderr, "%s%s%s", hasPlace ? "" : "attnc: error: ", message.c_str(),
               message.ends_with('\n') ? "" : "\n");
  return kFailure;
}
