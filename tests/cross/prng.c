/* Windows's bcryptprimitives.dll, as far as Rust's standard library uses it. For .ci/cross. */
unsigned char SystemFunction036(void* buffer, unsigned long bytes); /* RtlGenRandom */

__declspec(dllexport) int ProcessPrng(void* buffer, __SIZE_TYPE__ bytes) { return SystemFunction036(buffer, bytes); }

int DllMainCRTStartup(void) { return 1; }
