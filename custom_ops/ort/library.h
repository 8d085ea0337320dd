// What the operating system's loader needs to know about this library.
#pragma once

#include <atomic>

#ifdef _WIN32
#define OA_EXPORT extern "C" __declspec(dllexport)
#else
#define OA_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace oa::ort {

// ONNX Runtime unloads a library with the options that registered it, while sessions may still use it.
void StayLoaded();

// The attention kernel that a node on a GPU last changed to, for `ort-attention info`.
inline std::atomic<const char*> newest_gpu_kernel{nullptr};

}  // namespace oa::ort
