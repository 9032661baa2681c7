// The PTX instructions that ptx.py turns inline assembly into. Every register is a `Bits`.
#pragma once
#include <initializer_list>

#include "runtime.h"

namespace ptx {

using emulator::Bits;

template <class T>
Bits read_operand(T value) {
  Bits bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  return bits;
}

template <class T>
void write_operand(T& operand, Bits bits) {
  __builtin_memcpy(&operand, &bits, sizeof operand);
}

struct Register {
  Bits& bits;
  Register(Bits& bits) : bits(bits) {}
};
using Registers = std::initializer_list<Register>;
using Values = std::initializer_list<Bits>;

enum class Space { global, shared };
enum class Type { f32, f16, bf16, e4m3, e5m2, e2m1 };
enum class Rounding { rn, rz };
enum class Operation { add, sub, mul, fma, max, min, max_magnitude };

// Element `index` of a register of packed values.
double decode(Type type, Bits packed, int index = 0);

void load(Space space, int bits, Registers to, Bits address);
void store(Space space, int bits, Bits address, Values values);

// `mov` between one register of `bits` and its equal parts.
void move(int bits, Registers to, Values from);
Bits permute(Bits low, Bits high, Bits selector);
Bits logic(Bits a, Bits b, Bits c, Bits table);

// `sources` is one register of `count` values, or one float32 for each value, the highest first.
Bits convert(Type to, Type from, int count, Rounding rounding, bool saturates, Values sources);
Bits arithmetic(Operation operation, Type type, int count, Bits a, Bits b, Bits c = 0);

// mma.sync with the shape m16n8k16, or m16n8k8 for TF32. Products are exact, and their sum is
// rounded once.
void mma(Type type, Registers d, Values a, Values b, Values c);
// wgmma with `a` in registers and `b` K-major in shared memory. It completes at once, and the FP8
// forms sum as exactly as the others, which the hardware's do not.
void wgmma(Type a_type, Type b_type, Registers d, Values a, Bits descriptor, bool adds);
void load_matrices(bool transposed, Registers to, Bits address);

// cp.async. A copy completes as late as is allowed, so that a missing wait gives a wrong result.
void start_copy(Bits to, Bits from, Bits nbytes, Bits source_bytes);
void commit_copies();
void finish_copies(Bits groups_left);
void finish_all_copies();
void forget_copies();  // those that an earlier block left unfinished

void mbarrier_init(Bits address, Bits arrivals);
void mbarrier_arrive(Bits address, Bits expected_bytes = 0);
bool mbarrier_test(Bits address, Bits parity);

// TMA copies, which complete at once. `place` is a tensor map's address and then the coordinates.
void load_box(Bits to, Values place, Bits mbarrier);
Bits round_to_tf32(Bits value, bool ties_away);
void multicast_box(Bits to, Values place, Bits mbarrier, Bits blocks);
void store_box(Values place, Bits from);

// mapa, and st.async to an address that it gave.
Bits address_in_block(Bits address, Bits rank);
void store_async(int bits, Bits address, Values values, Bits mbarrier);

bool elect(Bits mask);

}  // namespace ptx
