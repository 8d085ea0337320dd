// What the operating system's loader needs to know about this library.
#pragma once

#ifdef _WIN32
#define OA_EXPORT extern "C" __declspec(dllexport)
#else
#define OA_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace oa::ort {

// ONNX Runtime unloads a library with the options that registered it, while sessions may still use it.
void StayLoaded();

}  // namespace oa::ort
