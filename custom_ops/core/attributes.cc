#include "core/attributes.h"

#include <algorithm>
#include <cmath>

namespace oa {
namespace {

// -1: unbounded.
int ReadBound(const Node& node, const char* name) {
  return static_cast<int>(std::clamp<int64_t>(node.Int(name).value_or(-1), -1, kMaxLength));
}

QuantMode ReadQuantMode(const Node& node, const char* name) {
  const std::string mode = node.Text(name).value_or("NONE");
  if (mode == "NONE") return QuantMode::kNone;
  if (mode == "PER_TENSOR") return QuantMode::kPerTensor;
  if (mode == "PER_CHANNEL") return QuantMode::kPerChannel;
  Reject("attribute ", name, " must be NONE, PER_TENSOR or PER_CHANNEL, but is ", Quoted(mode));
}

}  // namespace

int ReadInt(const Node& node, const char* name, int fallback, int lowest, int highest) {
  const int64_t value = node.Int(name).value_or(fallback);
  if (value < lowest || value > highest) {
    Reject("attribute ", name, " must lie in [", lowest, ", ", highest, "], but is ", value);
  }
  return static_cast<int>(value);
}

int ReadRequiredInt(const Node& node, const char* name, int lowest, int highest) {
  if (!node.Int(name)) Reject("attribute ", name, " is required, but is absent");
  return ReadInt(node, name, 0, lowest, highest);
}

bool ReadFlag(const Node& node, const char* name, bool fallback) { return ReadInt(node, name, fallback, 0, 1); }

float ReadFinite(const Node& node, const char* name, float fallback) {
  const float value = node.Float(name).value_or(fallback);
  if (!std::isfinite(value)) Reject("attribute ", name, " must be finite, but is ", value);
  return value;
}

float ReadEpsilon(const Node& node, const char* name, float fallback) {
  const float epsilon = ReadFinite(node, name, fallback);
  if (epsilon < 0) Reject("attribute ", name, " must not be negative, but is ", epsilon);
  return epsilon;
}

AttentionAttributes::AttentionAttributes(const Node& node)
    : heads(ReadRequiredInt(node, "num_heads", 1, kMaxHeads)),
      kv_heads(ReadRequiredInt(node, "kv_num_heads", 1, kMaxHeads)),
      scale(ReadFinite(node, "scale", 0)),
      softcap(std::max(ReadFinite(node, "softcap", 0), 0.0f)),
      causal(ReadFlag(node, "causal", true) && ReadFlag(node, "is_causal", true)),
      local_window(ReadBound(node, "local_window_size")),
      window(local_window),
      lookahead(causal ? 0 : kMaxLength),
      segments(static_cast<Segments>(ReadInt(node, "segment_union", 0, 0, 2))),
      zero_sink(node.Int("smooth_softmax") == 1),
      binary_key_mask(ReadFlag(node, "binary_key_mask", false)),
      exact_total(ReadFlag(node, "exact_total", false)),
      rotary(ReadFlag(node, "do_rotary", false)),
      interleaved(ReadFlag(node, "rotary_interleaved", false)),
      query_epsilon(ReadEpsilon(node, "q_norm_epsilon", ReadEpsilon(node, "qk_norm_epsilon", 1e-6f))),
      key_epsilon(ReadEpsilon(node, "k_norm_epsilon", ReadEpsilon(node, "qk_norm_epsilon", 1e-6f))),
      key_quant(ReadQuantMode(node, "k_quant_type")),
      value_quant(ReadQuantMode(node, "v_quant_type")) {
  if (const int left = ReadBound(node, "left_window_size"); left >= 0) {
    window = window < 0 ? left + 1 : Min(window, left + 1);
  }
  if (const int right = ReadBound(node, "right_window_size"); right >= 0) lookahead = Min(lookahead, right);
  if (heads % kv_heads != 0) {
    Reject("num_heads (", heads, ") must be a multiple of kv_num_heads (", kv_heads,
           "); use equal values if no head is shared");
  }
  if ((key_quant == QuantMode::kNone) != (value_quant == QuantMode::kNone)) {
    Reject("k_quant_type and v_quant_type must be NONE both or neither, because the two caches share a type, but only ",
           key_quant == QuantMode::kNone ? "k_quant_type" : "v_quant_type", " is NONE");
  }
}

}  // namespace oa
