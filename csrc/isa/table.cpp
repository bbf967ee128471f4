// Compiled once for each instruction set, with ACCEL_ISA naming it.
#include "../isa.h"
#include "attention.h"
#include "linear.h"
#include "rows.h"

#define ACCEL_QUOTE(name) #name
#define ACCEL_NAME(name) ACCEL_QUOTE(name)

namespace accel {
namespace {

template <class T>
constexpr Loops kLoops = {widen<T>,     Product<T>::stage, linear<T>, attention<T>,
                          pointwise<T>, rms_norm<T>,       argmax<T>};

}  // namespace

extern const Isa ACCEL_ISA = {ACCEL_NAME(ACCEL_ISA), kLoops<float>, kLoops<BFloat16>,
                              kLoops<Float16>};

}  // namespace accel
