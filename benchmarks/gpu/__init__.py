"""Times the operators on a CUDA GPU beside ONNX Runtime, cuDNN, FlashAttention and the limits of the card."""
