// Reads and checks the attributes that several operators share.
#pragma once

#include "core/operator.h"

namespace oa {

int ReadInt(const Node& node, const char* name, int fallback, int lowest, int highest);
int ReadRequiredInt(const Node& node, const char* name, int lowest, int highest);
bool ReadFlag(const Node& node, const char* name, bool fallback);
float ReadFinite(const Node& node, const char* name, float fallback);
float ReadEpsilon(const Node& node, const char* name, float fallback);

enum class QuantMode { kNone, kPerTensor, kPerChannel };

// An operator that lacks one of these attributes gets its default.
struct AttentionAttributes {
  explicit AttentionAttributes(const Node& node);

  int heads;
  int kv_heads;
  float scale;    // 0: 1 / sqrt(head size)
  float softcap;  // 0: off
  bool causal;
  int local_window;  // -1: off
  int window;        // as Mask has them, from all the attributes that bound it
  int lookahead;
  Segments segments;
  bool zero_sink;
  bool binary_key_mask;
  bool exact_total;
  bool rotary;
  bool interleaved;
  float query_epsilon;
  float key_epsilon;
  QuantMode key_quant;
  QuantMode value_quant;
};

}  // namespace oa
