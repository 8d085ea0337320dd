/* The options of ort-attention, for C and C++ programs.
 *
 * The library is loaded, not linked. Add any of these entries to the session options with AddSessionConfigEntry, and
 * then pass the library's path to RegisterCustomOpsLibrary_V2, which reads them. Options that are added later have no
 * effect. A wrong value fails the creation of the session, with a message that names the entry.
 */
#ifndef ORT_ATTENTION_H_
#define ORT_ATTENTION_H_

/* "1" allows and "0" forbids TF32 in float32 attention on a GPU. By default the provider's use_tf32 decides. */
#define ORT_ATTENTION_CONFIG_TF32 "ort_attention.tf32"

/* "1" allows products of lower precision on the CPU. The default is "0". */
#define ORT_ATTENTION_CONFIG_FAST_MATH "ort_attention.fast_math"

/* The CPU's instruction set: "avx512", "avx2", "neon" or "scalar". The default is the best that the CPU has. */
#define ORT_ATTENTION_CONFIG_ISA "ort_attention.isa"

#endif
