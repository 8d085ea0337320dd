// PagedAttention: its table, and the validation of a call into an attention problem.
#include "core/attention_inputs.h"
#include "core/mask_inputs.h"
#include "core/value_checks.h"

namespace oa {
namespace {

enum Input {
  kQuery,
  kKey,
  kValue,
  kKeyCache,
  kValueCache,
  kFirstTokens,
  kPastLengths,
  kBlockTable,
  kCos,
  kSin,
  kSlots,
  kSinks,
  kQueryNorm,
  kKeyNorm,
  kKeyScale,
  kValueScale,
  kMetadata
};
enum Output { kOutput, kKeyCacheOut, kValueCacheOut };

constexpr int kMinPageSize = 16;

CacheView ViewOfPages(const AttentionProblem& p, const Tensor& cache, int channels) {
  ExpectShape(cache, {p.cache.paging.pages, p.cache.rows, p.kv_heads, StoredChannels(p.cache.type, channels)},
              "(pages, page size, kv_num_heads, head size)");
  const int64_t head = RowBytes(p.cache.type, channels);
  return {static_cast<char*>(cache.data), head * p.kv_heads * p.cache.rows, head, head * p.kv_heads};
}

void DescribePages(AttentionProblem& p, const Tensor& keys, const Tensor& values, const Tensor& table,
                   const Tensor& slots) {
  Paging& paging = p.cache.paging;
  ExpectRank(keys, 4, "(pages, page size, kv_num_heads, head size)");
  paging.pages = LengthOf(keys, 0);
  const int size = p.cache.rows = LengthOf(keys, 1);
  if (size < kMinPageSize || (size & (size - 1)) != 0) {
    Reject("the page size of key_cache must be a power of two from ", kMinPageSize, ", but is ", size);
  }
  paging.size_log2 = __builtin_ctz(size);
  p.cache.key = ViewOfPages(p, keys, p.head_size);
  p.cache.value = ViewOfPages(p, values, p.value_head_size);
  p.cache.append = true;

  ExpectType(table, {DataType::kInt32});
  ExpectRank(table, 2, "(batch, pages per entry)");
  ExpectShape(table, {p.batch, table.shape[1]}, "(batch, pages per entry)");
  paging.table = table.As<int32_t>();
  paging.table_width = LengthOf(table, 1);
  if (p.lengths.tokens != 0 && paging.table_width == 0) {
    Reject("block_table must map a page for the ", p.lengths.tokens, " new tokens, but has shape ", table.shape);
  }
  p.lengths.total = static_cast<int>(Min<int64_t>(int64_t{paging.table_width} * size, kMaxLength));
  if (slots) {
    ExpectType(slots, {DataType::kInt32});
    ExpectShape(slots, {p.lengths.tokens}, "(tokens)");
    paging.slots = slots.As<int32_t>();
  }
}

// Upper bounds on an entry's new tokens and on its keys, where 0 means unknown. They let a GPU launch less work.
void ApplyBounds(AttentionProblem& p, const Tensor& metadata) {
  if (!metadata) return;
  ExpectType(metadata, {DataType::kInt32});
  if (!(metadata.shape == Shape{3})) ExpectShape(metadata, {2}, "(2) or (3)");
  const int32_t* bounds = metadata.As<int32_t>();
  for (int i = 0; i < metadata.shape[0]; ++i) {
    if (bounds[i] < 0) Reject("attention_metadata[", i, "] must not be negative, but is ", bounds[i]);
  }
  if (bounds[0]) p.query_length = p.key_length = Min(p.query_length, bounds[0]);
  if (bounds[1]) p.lengths.total = Min(p.lengths.total, bounds[1]);
}

// The value of k_cache_dtype or v_cache_dtype, which only has to confirm the tensor's type.
struct CacheTypeName {
  CacheTypeName(const Node& node, const char* attribute)
      : attribute(attribute), name(node.Text(attribute).value_or("")) {
    if (name == "float4e2m1") Reject("attribute ", attribute, " is float4e2m1, which is not supported; use int4");
  }

  void Check(DataType type) const {
    const bool packed = type == DataType::kUInt8;
    const std::string expected = packed ? "int4" : ToText(type);
    if (name == expected || (name.empty() && !packed)) return;
    Reject("attribute ", attribute, " must be ", expected, " for a cache of type ", type, ", but is ", Quoted(name));
  }

  const char* attribute;
  std::string name;
};

class PagedAttention final : public Operator {
 public:
  explicit PagedAttention(const Node& node)
      : attributes_(node),
        rotary_offset_(ReadInt(node, "rotary_offset", 0, 0, kMaxHeadSize)),
        value_head_size_(ReadInt(node, "v_head_size", 0, 0, kMaxHeadSize)),
        key_type_(node, "k_cache_dtype"),
        value_type_(node, "v_cache_dtype"),
        has_key_out_(node.HasOutput(kKeyCacheOut)),
        has_value_out_(node.HasOutput(kValueCacheOut)) {
    if (const std::string layout = node.Text("kv_cache_layout").value_or("SEPARATE"); layout != "SEPARATE") {
      Reject("attribute kv_cache_layout must be SEPARATE (LATENT is not supported), but is ", Quoted(layout));
    }
    if (rotary_offset_ % 8 != 0) Reject("attribute rotary_offset must be a multiple of 8, but is ", rotary_offset_);
  }

  void Run(Call& call) const override {
    const Tensor query = call.Input(kQuery), keys = call.Input(kKeyCache), values = call.Input(kValueCache);
    AttentionProblem p = DescribeTokens(attributes_, query, call.Input(kKey), call.Input(kValue), /*ragged=*/true);
    if (value_head_size_ && value_head_size_ != p.value_head_size) {
      Reject("attribute v_head_size must be 0 or the head size of value (", p.value_head_size, "), but is ",
             value_head_size_);
    }
    DescribeFirstTokens(p, call.Input(kFirstTokens));
    p.lengths.keys = ReadPerEntry(call.Input(kPastLengths), p.batch);
    Require(values, "in the SEPARATE layout");
    DescribeCacheType(p, attributes_, keys, values, call.Input(kKeyScale), call.Input(kValueScale));
    key_type_.Check(p.cache.type);
    value_type_.Check(p.cache.type);
    DescribePages(p, keys, values, call.Input(kBlockTable), call.Input(kSlots));
    ApplyBounds(p, call.Input(kMetadata));
    DescribeRotation(p, attributes_, call.Input(kCos), call.Input(kSin), {}, rotary_offset_);
    DescribeNorms(p, attributes_, call.Input(kQueryNorm), call.Input(kKeyNorm));
    DescribeSinks(p, attributes_, call.Input(kSinks));
    if (call.CanReadValues() && p.lengths.tokens) CheckValues(p, "past_seqlens");

    DescribeOutput(p, call, query);
    void* key_out = has_key_out_ ? call.Output(kKeyCacheOut, keys.shape) : nullptr;
    void* value_out = has_value_out_ ? call.Output(kValueCacheOut, values.shape) : nullptr;
    if (p.lengths.tokens) call.Attend({{}, p, {}});

    // The caches are written in place. An output that the caller did not bind to its input gets a copy.
    const auto mirror = [&](void* out, const CacheView& cache) {
      if (out && out != cache.data) call.Copy(out, cache.data, cache.block_stride * p.cache.paging.pages);
    };
    mirror(key_out, p.cache.key);
    mirror(value_out, p.cache.value);
  }

 private:
  AttentionAttributes attributes_;
  int rotary_offset_, value_head_size_;
  CacheTypeName key_type_, value_type_;
  bool has_key_out_, has_value_out_;
};

}  // namespace

const OperatorSchema& PagedAttentionSchema() {
  using Kind = Slot::Kind;
  static const OperatorSchema schema = {
      "PagedAttention",
      {{"query", Kind::kData, true},
       {"key"},
       {"value"},
       {"key_cache", Kind::kCache, true},
       {"value_cache", Kind::kCache},
       {"cumulative_sequence_length", Kind::kOther, true},
       {"past_seqlens", Kind::kOther, true},
       {"block_table", Kind::kOther, true},
       {"cos_cache"},
       {"sin_cache"},
       {"slot_mapping"},
       {"head_sink"},
       {"q_norm_weight"},
       {"k_norm_weight"},
       {"k_scale"},
       {"v_scale"},
       {"attention_metadata", Kind::kHost}},
      {{"output", Kind::kData, true}, {"key_cache_out", Kind::kCache}, {"value_cache_out", Kind::kCache}},
      {"num_heads", "kv_num_heads", "scale", "is_causal", "local_window_size", "softcap", "do_rotary",
       "rotary_interleaved", "rotary_offset", "qk_norm_epsilon", "k_quant_type", "v_quant_type", "k_cache_dtype",
       "v_cache_dtype", "kv_cache_layout", "v_head_size"},
      /*quantised_cache=*/true,
      Create<PagedAttention>,
      /*updates_input_cache=*/true};
  return schema;
}

}  // namespace oa
