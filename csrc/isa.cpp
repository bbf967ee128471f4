// Chooses the instruction set.
#include "step.h"

namespace accel {

extern const Isa portable, avx2, avx512, avx512_bf16;

namespace {

std::vector<const Isa*> supported() {
  std::vector<const Isa*> found;
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor with both of these has F16C, which older compilers cannot ask about.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#if defined(ACCEL_EMULATED_AVX512)
  found.push_back(&avx512);
#else
  if (has_avx2 && __builtin_cpu_supports("avx512f")) found.push_back(&avx512);
#endif
#if defined(ACCEL_AVX512_BF16)
  if (__builtin_cpu_supports("avx512bf16")) found.insert(found.begin(), &avx512_bf16);
#endif
  if (has_avx2) found.push_back(&avx2);
#endif
  found.push_back(&portable);
  return found;
}

const Isa* chosen = supported().front();

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Isa* isa : supported()) names.push_back(isa->name);
  return names;
}

void choose_instruction_set(const std::string& name) {
  for (const Isa* isa : supported()) {
    if (isa->name == name) return void(chosen = isa);
  }
  throw std::invalid_argument("this processor cannot run " + name);
}

const Loops& loops_for(DType dtype) {
  if (dtype == DType::bfloat16) return chosen->bfloat16;
  if (dtype == DType::float16) return chosen->float16;
  require(dtype == DType::float32, "expected float32, bfloat16 or float16");
  return chosen->float32;
}

}  // namespace accel
