// The readers of files. Where a checksum or a length guards the contents, the input is also wrapped
// in a right one, so that what lies behind it is reached.
#include "runtime/bundle/Bundle.h"
#include "runtime/bundle/PlanJson.h"
#include "runtime/bundle/RequestJson.h"
#include "runtime/cache/Archive.h"
#include "runtime/cache/DiskCache.h"
#include "runtime/launch/Binding.h"
#include "runtime/launch/Launcher.h"
#include "runtime/tune/TuningFile.h"
#include "tests/fuzz/Targets.h"
#include "tools/attnc/inputs/Safetensors.h"
#include "tools/attnc/model/ModelConfig.h"

#include <fmt/ranges.h>
#include <llvm/ADT/StringExtras.h>

#include <fstream>

namespace attnc::fuzz {
namespace {

namespace fs = std::filesystem;

const std::vector<std::string> kNumbers{"0",          "1",     "2",
                                        "7",          "33",    "-1",
                                        "2147483648", "1e300", "9223372036854775807",
                                        "null",       "true",  "NaN",
                                        "[]",         "{}",    "18446744073709551615"};

void require(bool holds, const char* what) {
  if (!holds) throw std::logic_error(what);
}

const fs::path& scratch() {
  static const struct Folder {
    std::string name = fs::temp_directory_path() / "attnc-fuzz-XXXXXX";
    fs::path path = mkdtemp(name.data());
    ~Folder() {
      std::error_code ignored;
      fs::remove_all(path, ignored);
    }
  } kFolder;
  return kFolder.path;
}

std::string fileWith(std::string_view bytes, std::string_view name = "input") {
  const fs::path path = scratch() / name;
  fs::remove(path); // truncating a file waits for the disk
  std::ofstream(path, std::ios::binary) << bytes;
  return path;
}

/// One bit flipped, or the end cut off, at a place that the contents choose.
std::string damaged(std::string file) {
  const std::size_t choice = std::hash<std::string>()(file);
  const std::size_t at = (choice >> 8) % (choice % 3 == 0 ? 32 : file.size());
  if (choice % 2 == 0) return file.substr(0, at);
  file[at] ^= 1 << (choice >> 4) % 8;
  return file;
}

std::vector<KernelRequest> sampleRequests() {
  const CacheFormat nibbles{CacheFormat::Codes::Int4, CacheFormat::Scales::Group, 32};
  const StandardGraph causal{.groupSize = 4, .causal = Causal::TopLeft, .returnsLse = true};
  return {{causal},
          {causal, {"q", "k", "v"}},
          {StandardGraph{.scale = 0.25,
                         .windowLeft = 100,
                         .maskFormula = "j < 9",
                         .keyLayout = KeyLayout::Paged,
                         .pageSize = 16,
                         .keyFormat = nibbles,
                         .batchHint = 2,
                         .queryLengthHint = 1}},
          {MergeGraph{.parts = 3}},
          {buildGraph({.headSize = 16}), {}, false, "blockN=64"}};
}

EmittedCode codeFor(const KernelRequest& request) {
  const Gpu& gpu = findGpu("h100");
  Program program = Program::parse(textOf(request, "seed"), "seed");
  program.lower(Stage::Scheduled, {&gpu, request.schedule});
  return program.emit(gpu);
}

void launchOnMock(const Plan& plan) {
  const Launcher launcher({{&findGpu("h100"), 90},
                           std::make_shared<EmittedCode>(EmittedCode{"", plan}),
                           std::make_shared<Binary>()});
  const auto address = [](std::size_t slot) { return reinterpret_cast<void*>((slot + 1) << 48); };
  const std::vector<std::int64_t> symbols(plan.signature.symbols.size(), 3);
  std::vector<TensorArgument> tensors;
  tensors.reserve(plan.signature.tensors.size());
  for (const Signature::Tensor& tensor : plan.signature.tensors)
    tensors.push_back(compactTensor(tensor, symbols, address(tensors.size())));
  const Binding binding(plan.signature, tensors);
  launcher.launch(0, binding.arguments(), address(kMaxArguments),
                  launcher.workspaceBytes(binding.arguments()));
}

/// The input is the index, with SIZES in place of the blobs' sizes, and then a blob on each line.
bool acceptsBundle(std::string_view input) {
  passes([&] { Bundle(std::string(input), "as a file"); });
  passes([&] { Bundle(sealBundle(input), "as a body"); });
  auto [index, rest] = llvm::StringRef(input).split('\n');
  std::vector<std::size_t> sizes;
  std::string blobs;
  for (const llvm::StringRef blob : llvm::split(rest, '\n')) {
    sizes.push_back(blob.size());
    blobs += blob;
  }
  const auto [before, after] = index.split("SIZES");
  const std::string file = sealBundle(
      fmt::format("{}{}{}\n{}", before.str(), fmt::join(sizes, ","), after.str(), blobs));
  require(!passes([&] { Bundle(damaged(file), "damaged"); }), "damage went unnoticed");
  return passes([&] {
    const Bundle bundle(file, "sealed");
    for (const Bundle::Kernel& kernel : bundle.kernels()) {
      Plan plan = bundle.planOf(kernel);
      setDefaults(plan.signature, kernel.request);
      passes([&] { launchOnMock(plan); });
    }
  });
}

bool acceptsRequest(std::string_view line) {
  KernelRequest request;
  if (!passes([&] { request = parseRequest(line); })) return false;
  require(keyOf(parseRequest(lineOf(request))) == keyOf(request), "a request's key changed");
  require(!describe(request).empty() || request.standard() == nullptr, "a request has no name");
  return true;
}

bool acceptsCacheEntry(std::string_view payload) {
  const DiskCache cache(scratch(), DiskCache::kDefaultCapacity);
  const std::string key = DiskCache::keyOf({"fuzz"});
  const fs::path path = fileWith(payload, key + ".attnc");
  require(!cache.load(key) && cache.list().size() == 1,
          "a file that is no entry was taken for one");
  fs::remove(path);
  cache.store(key, "entry", payload);
  require(cache.load(key) == payload, "an entry changed");
  std::ifstream file(path, std::ios::binary);
  fileWith(damaged({std::istreambuf_iterator<char>(file), {}}), key + ".attnc");
  require(!cache.load(key), "damage went unnoticed");
  EmittedCode code;
  Binary binary;
  return restore(payload, code) || restore(payload, binary);
}

bool loadsTensors(std::string_view bytes) {
  return passes([&] {
    const cli::SafetensorsFile file(fileWith(bytes));
    for (const auto& [name, entry] : file.entries()) passes([&] { std::ignore = file.load(name); });
  });
}

/// The input is the header, a line end, and the data.
bool acceptsSafetensors(std::string_view input) {
  loadsTensors(input);
  const std::uint64_t length = std::min(input.find('\n'), input.size() - 1) + 1;
  return loadsTensors(std::string(reinterpret_cast<const char*>(&length), sizeof length) +
                      std::string(input));
}

bool acceptsTuningFile(std::string_view text) {
  const TuningFile file(fileWith(text, "tuning"));
  const KernelRequest request = sampleRequests()[0];
  const attnc::Target target{&findGpu("h100"), 90};
  const bool hadWinner = file.find(request, target).has_value();
  if (passes([&] { file.store({request, "h100", 90, "stages=7"}); }))
    require(file.find(request, target).value_or(Winner()).schedule == "stages=7",
            "a winner was lost");
  fs::remove(file.path().string() + ".damaged-1");
  return hadWinner;
}

bool acceptsConfig(std::string_view text) {
  return passes([&] {
    const cli::Model model = cli::readModelConfig(fileWith(text));
    require(!model.layers.kinds.empty(), "a model has no layers");
    for (const cli::LayerKind& kind : model.layers.kinds)
      if (const auto& layer = kind.attention)
        require(layer->kvHeads > 0 && layer->heads % layer->kvHeads == 0 && layer->headDim > 0,
                "a layer makes no sense");
    passes([&] { std::ignore = model.layers.find("1"); });
  });
}

} // namespace

Target bundleTarget() {
  Target target{acceptsBundle, {}, kNumbers};
  for (const KernelRequest& request : sampleRequests())
    target.seeds.push_back(fmt::format(
        "{}\n{}\n{}\n\177ELF",
        R"({"attnc":"0.1.0","blobs":[SIZES],"kernels":[{"capability":90,"cubin":2,"gpu":"h100",)"
        R"("line_info":false,"nvrtc":13000,"plan":1,"request":0}]})",
        lineOf(request), jsonOf(codeFor(request).plan)));
  return target;
}

Target listTarget() {
  Target target{acceptsRequest, {}, kNumbers};
  for (const KernelRequest& request : sampleRequests()) target.seeds.push_back(lineOf(request));
  return target;
}

Target cacheTarget() {
  Target target{acceptsCacheEntry, {archive(Binary{"ptx", "cubin", "log", "maker", 13000})}};
  for (const KernelRequest& request : sampleRequests())
    target.seeds.push_back(archive(EmittedCode{"cuda", codeFor(request).plan}));
  target.words = {std::string(8, '\xff'), std::string(8, '\0'), "\x7f"};
  return target;
}

Target tuningTarget() {
  std::vector<std::string> winners;
  for (const KernelRequest& request : sampleRequests())
    winners.push_back(fmt::format(
        R"({{"capability":90,"gpu":"h100","request":{},"schedule":"stages=2","seconds":0.5}})",
        lineOf(request)));
  return {acceptsTuningFile,
          {fmt::format(R"({{"format":1,"winners":[{}]}})", fmt::join(winners, ","))},
          kNumbers};
}

Target safetensorsTarget() {
  return {acceptsSafetensors,
          {R"({"q":{"dtype":"BF16","shape":[1,2,2,2],"data_offsets":[0,16]},)"
           R"("mask":{"dtype":"BOOL","shape":[4],"data_offsets":[16,20]}})"
           "\nsixteen_bytes_andfor",
           R"({"__metadata__":{"format":"pt","step":"12"},)"
           R"("empty":{"dtype":"F32","shape":[0,3,5],"data_offsets":[0,0]},)"
           R"("k":{"dtype":"F4","shape":[8],"data_offsets":[0,4]},)"
           R"("scale":{"dtype":"I32","shape":[],"data_offsets":[4,8]}})"
           "\nfourmore"},
          kNumbers};
}

Target configTarget() {
  return {acceptsConfig,
          {R"({"model_type":"llama","num_attention_heads":32,"num_key_value_heads":8,)"
           R"("hidden_size":4096,"num_hidden_layers":4,"torch_dtype":"bfloat16"})",
           R"({"text_config":{"model_type":"gemma2","num_attention_heads":8,"head_dim":256,)"
           R"("query_pre_attn_scalar":256,"attn_logit_softcapping":50.0,"sliding_window":4096,)"
           R"("num_hidden_layers":2,"layer_types":["sliding_attention","full_attention"]}})",
           R"({"model_type":"deepseek_v3","num_attention_heads":128,"kv_lora_rank":512,)"
           R"("qk_rope_head_dim":64,"qk_nope_head_dim":128,"v_head_dim":128,"hidden_size":7168,)"
           R"("rope_scaling":{"type":"yarn","factor":40,"mscale_all_dim":1.0}})",
           R"({"model_type":"gemma3_text","num_attention_heads":4,"head_dim":64,)"
           R"("sliding_window":512,"sliding_window_pattern":6,"num_hidden_layers":26})"},
          kNumbers};
}

} // namespace attnc::fuzz
