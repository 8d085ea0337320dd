#pragma once

namespace oa::plugin {

inline constexpr char kProviderName[] = "OrtAttentionExecutionProvider";

}  // namespace oa::plugin
