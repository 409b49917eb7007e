// What the command line said. An empty optional is a flag that wasn't given.
#pragma once

#include "compiler/Compiler.h"
#include "compiler/frontend/standard/StandardGraph.h"

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace attnc::cli {

using Size = std::optional<std::int64_t>;
template <typename T> using Assignments = std::vector<std::pair<std::string, T>>;

/// The keys that a query sees before its own, and after it. Empty is all of them.
struct Window {
  Size left, right;
  bool operator==(const Window&) const = default;
};

struct CacheType {
  CacheFormat::Codes codes = CacheFormat::Codes::Plain;
  std::optional<DType> plain; ///< the 16-bit type that was named
};

struct CacheScales {
  CacheFormat::Scales by = CacheFormat::Scales::None;
  Size groupSize;
};

struct ServingOptions {
  bool decode = false, varlen = false, append = false;
  Size pageSize, topK;
  std::optional<CacheType> type;
  std::optional<CacheScales> scales;
  std::optional<DType> scaleType;
  std::optional<bool> latent;
  bool fp8 = false;
  Size scaleBlock;

  [[nodiscard]] bool hasCache() const { return !topK && (decode || append || pageSize); }
};

struct GivenFlag {
  enum class Kind : std::uint8_t {
    Variant,  ///< it is compiled in
    Serving,  ///< likewise, and it chooses the cache or the arithmetic
    Argument, ///< a size or the scale, which a run may give to any graph
  };
  std::string name;
  Kind kind = Kind::Variant;
};

/// A graph file, or the flags that describe a standard graph.
struct GraphOptions {
  std::optional<std::string> file;
  std::optional<std::string> model;
  std::optional<std::string> layer;
  std::optional<std::string> kind; ///< no flag: set for a model with several kinds of layer
  Size batch, heads, kvHeads, seq, kvSeq, headDim, valueDim;
  std::optional<DType> type;
  std::optional<bool> causal;
  std::optional<Causal> alignment;
  std::optional<double> scale;
  std::optional<Window> window;
  Size chunk;
  std::optional<double> softCap; ///< 0 is none
  std::optional<bool> alibi, sinks;
  std::optional<Rotary> rope;
  ServingOptions serving;
  StandardGraph direct;         ///< the options that a flag sets as they are, and no model does
  std::vector<GivenFlag> given; ///< of all those that describe a standard graph

  /// --causal-align and --decode each imply --causal.
  [[nodiscard]] bool isCausal() const { return causal.value_or(alignment || serving.decode); }
};

struct CompileOptions {
  std::string gpu;
  Assignments<std::string> schedule; ///< one with no name holds a part for each kernel
  std::optional<std::string> dumpFolder;
  bool lineInfo = false;
};

struct BackwardOptions {
  bool ofQkv = false, deterministic = false;
  std::string gradients; ///< names, with commas

  [[nodiscard]] bool isWanted() const { return ofQkv || !gradients.empty(); }
};

enum class Format : std::uint8_t { Cuda, Ptx, Cubin, Plan };

struct EmitOptions {
  GraphOptions graph;
  CompileOptions compile;
  Format format = Format::Cuda;
  BackwardOptions backward;
  std::string output = "-";
  bool launcher = false;
  std::optional<std::string> name; ///< of the launcher
};

struct ExplainOptions {
  GraphOptions graph;
  CompileOptions compile;
  BackwardOptions backward;
  bool json = false, ir = false;
  std::optional<std::string> html;
};

struct BundleOptions {
  GraphOptions graph;
  CompileOptions compile; ///< its `gpu` may be several, with commas
  BackwardOptions backward;
  std::vector<std::string> from;
  bool allLengths = false;
  std::optional<std::string> output;
  std::optional<std::string> list;
};

enum class Device : std::uint8_t { Auto, Cpu, Cuda };

struct RunOptions {
  GraphOptions graph;
  CompileOptions compile;
  Device device = Device::Auto;
  std::optional<Stage> stage;
  Assignments<std::int64_t> symbols;
  Assignments<double> scalars;
  std::optional<std::string> inputs;
  std::optional<std::uint64_t> seed;
  std::optional<std::string> output;
  bool check = false;
  std::optional<std::string> reference;
  std::optional<double> tolerance;
  bool noWorkLimit = false;
};

struct BenchOptions {
  RunOptions run; ///< the graph, its schedule and its inputs
  BackwardOptions backward;
  Size samples;
  std::optional<double> pricePerHour;
  bool json = false;
};

struct TuneOptions {
  RunOptions run; ///< the graph, the fields to fix and the inputs
  BackwardOptions backward;
  Size candidates;
  std::optional<double> secondsEach;
  bool isDryRun = false, json = false;
};

/// Adds what --schedule gives. Refuses a field that is set twice.
void addScheduleFields(CompileOptions& options, std::string_view text);

/// The fields as LoweringOptions::schedule takes them.
std::string scheduleText(const CompileOptions& options);

/// The inputs whose gradients are wanted.
std::vector<std::string> gradientNames(const BackwardOptions& options);

/// `f16`, `fp16`, `float16`, `half`, `bf16` or `bfloat16`, in any case and with or without
/// `torch.`.
std::optional<DType> halfTypeNamed(std::string_view name);

// Each of these reads the value of `flag`, or throws Error.
std::int64_t parseSize(std::string_view flag,
                       std::string_view text);                    ///< 1 to kMaxSize; `8k` is 8192
double parseNumber(std::string_view flag, std::string_view text); ///< finite in fp32
std::uint64_t parseSeed(std::string_view flag, std::string_view text);
std::optional<double> parseUnlessZero(std::string_view flag, std::string_view text);
Window parseWindow(std::string_view flag, std::string_view text); ///< `1023,0`; -1 is no limit
DType parseType(std::string_view flag, std::string_view text);
Assignments<std::string> parseAssignments(std::string_view flag,
                                          std::string_view text); ///< `a=1,b=2`
/// The position of `text` among `choices`, in any case.
std::size_t parseChoice(std::string_view flag, std::string_view text,
                        const std::vector<std::string_view>& choices);

} // namespace attnc::cli
