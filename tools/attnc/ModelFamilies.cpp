#include "tools/attnc/ModelFamilies.h"

#include "runtime/Json.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>

namespace attnc::cli {
namespace {

struct Implied {
  llvm::StringLiteral modelTypes;
  std::string_view fields;
};

// Two kinds of entry: what a model's code does with no field to say so, and the defaults of the
// models whose published `text_config` lists only what differs from them. The first entry wins.
constexpr Implied kImplied[] = {
    {"llama mistral", R"({"hidden_size": 4096, "num_attention_heads": 32})"},
    {"mistral", R"({"num_key_value_heads": 8, "sliding_window": 4096})"},
    {"gemma", R"({"head_dim": 256})"},
    {"gemma2", R"({"attn_logit_softcapping": 50.0})"},
    {"gemma2 gemma3_text", R"({"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
                               "query_pre_attn_scalar": 256, "sliding_window": 4096})"},
    {"gemma2 gpt_oss vaultgemma", R"({"sliding_window_pattern": 2})"},
    {"cohere2 exaone4 olmo3", R"({"sliding_window_pattern": 4})"},
    {"gemma3_text", R"({"sliding_window_pattern": 6})"},
    {"gpt_oss", R"({"sliding_window": 128})"},
    {"qwen2 qwen3 qwen2_moe qwen3_moe",
     R"({"use_sliding_window": false, "max_window_layers": 28})"},
    {"llama4_text", R"({"attention_chunk_size": 8192, "no_rope_layer_interval": 4})"},
    {"modernbert modernbert-decoder",
     R"({"local_attention": 128, "global_attn_every_n_layers": 3})"},
    {"gemma3n_text gemma4_text gpt_neo t5 mt5 umt5 longt5 switch_transformers",
     R"({"scale_attn_weights": false})"},
    {"t5 mt5 umt5 longt5", R"({"relative_attention_num_buckets": 32})"},
    {"gpt_oss deepseek_v4", R"({"attention_sinks": true})"},
    {"bloom mpt", R"({"alibi": true})"},
    {"falcon gpt_bigcode", R"({"multi_query": true})"},
    {"xlnet transfo-xl wav2vec2-conformer", R"({"relative_attention": true})"},
    {"llama mistral gemma gemma2 gemma3_text gpt2 gptj gpt_neo gpt_neox gpt_bigcode openai-gpt opt "
     "bloom falcon mpt clip_text_model",
     R"({"is_causal": true})"},
    {"electra mpnet ernie esm longformer big_bird xlnet layoutlm layoutlmv2 layoutlmv3 luke "
     "roformer wav2vec2 wavlm data2vec-text data2vec-audio siglip_text_model siglip2_text_model",
     R"({"is_encoder": true})"},
    {"beit deit dinov2 vit vit_mae", R"({"is_encoder": true})"},
};

} // namespace

void addImpliedFields(llvm::json::Object& config) {
  const std::string modelType = config.getString("model_type").value_or("").str();
  for (const Implied& implied : kImplied) {
    if (!llvm::is_contained(llvm::split(implied.modelTypes, ' '), modelType)) continue;
    for (auto& [key, value] : parseJsonObject(implied.fields))
      config.try_emplace(key, std::move(value));
  }
  if (llvm::StringRef(modelType).contains("bert")) config.try_emplace("is_encoder", true);
}

} // namespace attnc::cli
