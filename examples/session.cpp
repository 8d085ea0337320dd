// Runs a fused float32 decoder from C++, with no Python: it prints what session.py prints.
//
// CMakeLists.txt builds it, and copies the library beside it.
//
//   ./session ./libort_attention.so fused/model.onnx
#include <onnxruntime_cxx_api.h>
#include <ort_attention.h>

#include <algorithm>
#include <filesystem>
#include <iostream>
#include <numeric>
#include <string>
#include <vector>

namespace {

constexpr int64_t kTokens = 4;

// The tokens 1 to 4 with no padding, and an empty cache.
Ort::Value MakeInput(const std::string& name, std::vector<int64_t> shape) {
  Ort::AllocatorWithDefaultOptions allocator;
  shape[0] = 1;
  if (name.rfind("past_key_values", 0) == 0) {
    shape[2] = 0;
    return Ort::Value::CreateTensor<float>(allocator, shape.data(), shape.size());
  }
  shape[1] = kTokens;
  Ort::Value value = Ort::Value::CreateTensor<int64_t>(allocator, shape.data(), shape.size());
  int64_t* data = value.GetTensorMutableData<int64_t>();
  if (name == "attention_mask") {
    std::fill_n(data, kTokens, 1);
  } else {
    std::iota(data, data + kTokens, name == "input_ids" ? 1 : 0);
  }
  return value;
}

int64_t NextToken(Ort::Session& session) {
  const std::vector<std::string> names = session.GetInputNames();
  std::vector<const char*> name_pointers;
  std::vector<Ort::Value> inputs;
  for (size_t i = 0; i < names.size(); ++i) {
    name_pointers.push_back(names[i].c_str());
    inputs.push_back(MakeInput(names[i], session.GetInputTypeInfo(i).GetTensorTypeAndShapeInfo().GetShape()));
  }
  const char* output = "logits";
  const auto outputs = session.Run(Ort::RunOptions(), name_pointers.data(), inputs.data(), inputs.size(), &output, 1);
  const int64_t vocabulary = outputs[0].GetTensorTypeAndShapeInfo().GetShape()[2];
  const float* last = outputs[0].GetTensorData<float>() + (kTokens - 1) * vocabulary;
  return std::max_element(last, last + vocabulary) - last;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: session LIBRARY MODEL\n";
    return 2;
  }
  try {
    Ort::Env environment;
    Ort::SessionOptions options;
    const std::filesystem::path library = argv[1], model = argv[2];  // on Windows, ONNX Runtime takes wide paths
    options.AddConfigEntry(ORT_ATTENTION_CONFIG_FAST_MATH, "0");     // optional, and before the library
    options.RegisterCustomOpsLibrary(library.c_str());               // the only line that a fused model needs
    Ort::Session session(environment, model.c_str(), options);
    std::cout << "next token: " << NextToken(session) << "\n";
  } catch (const Ort::Exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
