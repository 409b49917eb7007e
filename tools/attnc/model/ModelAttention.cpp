#include "tools/attnc/model/ModelAttention.h"

#include "tools/attnc/model/ConfigFields.h"

namespace attnc::cli {
namespace {

using llvm::json::Object;

constexpr const char* kHeads[] = {
    "num_attention_heads",     "n_head",         "n_heads", "num_heads",
    "encoder_attention_heads", "attention_heads"};
constexpr const char* kKvHeads[] = {"num_key_value_heads", "num_kv_heads", "n_head_kv",
                                    "n_kv_heads", "kv_n_heads"};
constexpr const char* kWidth[] = {"n_embed", "hidden_size", "n_embd",
                                  "d_model", "dim",         "embed_dim"};
constexpr const char* kHeadDim[] = {"head_dim", "attention_head_dim", "attention_head_size", "d_kv",
                                    "d_head",   "kv_channels"};

std::int64_t kvHeadsOf(const ConfigFields& fields, std::int64_t heads) {
  // The first Falcons say multi_query and still list as many KV heads as query heads.
  if (fields.flag({"multi_query"}) == true && fields.flag({"new_decoder_architecture"}) != true)
    return 1;
  if (fields.text({"attn_type"}) == "multiquery_attention") return 1;
  if (fields.flag({"multi_query_attention"}) == true)
    return fields.size({"multi_query_group_num"}).value_or(1);
  return fields.size(kKvHeads).value_or(heads);
}

std::int64_t headDimOf(const ConfigFields& fields, std::int64_t heads) {
  // DeepSeek's `head_dim` is only the rotary part.
  if (const auto plain = fields.sizeUnlessOff({"qk_nope_head_dim"}))
    return *plain + fields.sizeUnlessOff({"qk_rope_head_dim"}).value_or(0);
  if (const auto size = fields.size(kHeadDim)) return *size;
  auto width = fields.size(kWidth);
  if (!width) refuse("it has neither 'head_dim' nor 'hidden_size'");
  if (fields.flag({"doubles_width"}) == true) *width *= 2;
  if (*width % heads != 0)
    refuse("it has no 'head_dim', and its hidden size of {} doesn't divide into {} heads", *width,
           heads);
  return *width / heads;
}

std::optional<bool> isCausal(const ConfigFields& fields) {
  const auto hasArchitecture = [&](llvm::StringRef suffix) {
    return llvm::any_of(fields.texts({"architectures"}),
                        [&](llvm::StringRef name) { return name.ends_with(suffix); });
  };
  // Gemma says true, "all", or "vision" for a model whose text stays causal.
  const llvm::StringRef bidirectional = fields.text({"use_bidirectional_attention"});
  if (bidirectional.empty() ? fields.flag({"use_bidirectional_attention"}) == true
                            : bidirectional == "all")
    return false;
  if (fields.isNull("is_causal")) return false;
  // BERT and its kin have a mask only as decoders, and `is_causal` can only take it away.
  if (fields.flag({"is_encoder"}) == true && fields.flag({"is_decoder"}) != true) return false;
  if (const auto causal = fields.flag({"is_causal"})) return causal;
  if (fields.flag({"is_decoder"}) == true || hasArchitecture("ForCausalLM")) return true;
  if (fields.flag({"is_encoder_decoder"}) == true) return false;
  if (hasArchitecture("ForMaskedLM") || (fields.has({"patch_size"}) && !fields.has({"vocab_size"})))
    return false;
  // Only a decoder has a KV cache.
  if (hasArchitecture("LMHeadModel") || fields.has({"use_cache"}) || fields.has(kKvHeads))
    return true;
  return std::nullopt;
}

std::optional<double> scaleOf(const ConfigFields& fields, std::int64_t headDim) {
  if (const auto scalar = fields.positive({"query_pre_attn_scalar"})) return 1 / std::sqrt(*scalar);
  if (const auto scale = fields.positive({"attention_multiplier", "softmax_scale"})) return scale;
  if (fields.flag({"scale_attn_weights"}) == false) return 1.0;
  if (fields.flag({"doubles_width"}) == true) return std::sqrt(2.0 / static_cast<double>(headDim));

  // DeepSeek puts YaRN's temperature in the scale: (1 + mscale * ln(factor) / 10)^2 / sqrt(dim).
  const Object* rope = fields.object({"rope_scaling"});
  if (rope == nullptr || rope->empty()) rope = fields.object({"rope_parameters"});
  if (rope == nullptr || !fields.has({"qk_nope_head_dim"})) return std::nullopt;
  const llvm::StringRef type = ConfigFields(*rope).text({"rope_type", "type"});
  if (type.empty() || type == "default") return std::nullopt;
  const auto mscale = ConfigFields(*rope).positiveUnlessOff({"mscale_all_dim"});
  const double factor = ConfigFields(*rope).positive({"factor"}).value_or(1);
  if (!mscale || factor <= 1) return std::nullopt;
  return std::pow(1 + *mscale * std::log(factor) / 10, 2) / std::sqrt(static_cast<double>(headDim));
}

std::optional<std::int64_t> reachOf(const ConfigFields& fields, bool causal) {
  if (fields.flag({"use_sliding_window"}) == false) return std::nullopt;
  // ModernBERT counts both sides. Its decoder keeps one, with the query's own key in it.
  if (const auto width = fields.sizeUnlessOff({"local_attention"});
      width && !fields.has({"sliding_window"}))
    return std::max<std::int64_t>(*width / 2 - (causal ? 1 : 0), 0);
  if (fields.flag({"window_size_omits_query"}) == true)
    if (const auto reach = fields.size({"sliding_window_size"})) return reach;
  const auto window = fields.sizeUnlessOff(
      {"sliding_window", "sliding_window_size", "window_size", "attention_window_size"});
  if (!window) return std::nullopt;
  if (causal) return *window - 1;
  return fields.has({"use_bidirectional_attention"}) ? *window / 2 : *window; // Gemma: both sides
}

} // namespace

bool hasHeads(const ConfigFields& fields) { return fields.has(kHeads); }

ModelAttention attentionOf(const ConfigFields& fields) {
  ModelAttention model;
  if (!fields.has(kHeads)) refuse("it has no 'num_attention_heads', nor a 'text_config' with one");
  model.heads = *fields.size(kHeads);
  model.kvHeads = kvHeadsOf(fields, model.heads);
  model.headDim = headDimOf(fields, model.heads);
  model.valueDim = fields.size({"v_head_dim"}).value_or(model.headDim);
  model.latentDim = fields.sizeUnlessOff({"kv_lora_rank"});
  if (model.latentDim) model.rotaryDim = fields.sizeUnlessOff({"qk_rope_head_dim"}).value_or(0);
  model.valuesAreKeys = fields.flag({"compresses_keys"}) == true;
  model.causal = isCausal(fields);
  model.scale = scaleOf(fields, model.headDim);
  model.reach = reachOf(fields, model.causal != false);
  model.chunk = fields.sizeUnlessOff({"attention_chunk_size"});
  model.softCap = fields.positiveUnlessOff({"attn_logit_softcapping", "attention_logit_cap"});
  model.alibi = fields.flag({"alibi", "use_alibi"}) == true ||
                fields.text({"position_embedding_type"}) == "alibi";
  model.sinks = fields.flag({"attention_sinks"}) == true;
  return model;
}

std::vector<std::string> otherFeaturesOf(const ConfigFields& fields, bool takesTopK) {
  std::vector<std::string> features;
  if (fields.has({"relative_attention_num_buckets"}) ||
      fields.flag({"relative_attention", "use_relative_position_bias"}) == true ||
      fields.text({"position_embedding_type"}).starts_with("relative"))
    features.emplace_back("a relative position bias");
  if (fields.flag({"scale_attn_by_inverse_layer_idx"}) == true)
    features.emplace_back("a scale that differs by layer");
  if (fields.has({"blocksparse_block_size", "attention_window", "num_random_blocks"}) ||
      (fields.has({"index_topk"}) && !takesTopK))
    features.emplace_back("a sparse choice of keys");
  return features;
}

} // namespace attnc::cli
