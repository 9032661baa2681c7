// The instructions, as the PTX manual defines them.
#include "instructions.h"

#include <math.h>
#include <string.h>

#include <algorithm>
#include <bit>
#include <vector>

namespace ptx {
namespace {

using emulator::fail;

struct Layout {
  int exponent_bits, fraction_bits;
  Bits largest, nan;  // as codes; the code above `largest` is infinity, where there is one
  bool has_infinity;

  int bits() const { return 1 + exponent_bits + fraction_bits; }
  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
};

constexpr Layout kLayouts[] = {
    {8, 23, 0x7F7FFFFF, 0x7FFFFFFF, true},  // f32
    {5, 10, 0x7BFF, 0x7FFF, true},          // f16
    {8, 7, 0x7F7F, 0x7FFF, true},           // bf16
    {4, 3, 0x7E, 0x7F, false},              // e4m3
    {5, 2, 0x7B, 0x7F, true},               // e5m2
    {2, 1, 7, 7, false},                    // e2m1
};

Bits low_bits(Bits value, int count) { return count < 64 ? value & ((1ull << count) - 1) : value; }
double power_of_two(int exponent) { return std::bit_cast<double>(Bits(1023 + exponent) << 52); }

Bits encode(Type type, double value, Rounding rounding = Rounding::rn, bool saturates = false) {
  const Layout& f = kLayouts[int(type)];
  if (isnan(value)) return f.nan;
  const Bits sign = Bits(signbit(value)) << (f.bits() - 1);
  if (isinf(value)) return sign | (f.largest + !saturates);
  const int exponent = std::max(int(std::bit_cast<Bits>(fabs(value)) >> 52) - 1023, 1 - f.bias());
  const double units = fabs(value) * power_of_two(f.fraction_bits - exponent);
  const Bits code = (Bits(exponent + f.bias() - 1) << f.fraction_bits) +
                    Bits(rounding == Rounding::rn ? rint(units) : units);
  return sign | std::min(code, f.largest + (!saturates && rounding == Rounding::rn));
}

char* checked(Space space, Bits address, Bits alignment, Bits nbytes, bool is_write) {
  if (address % alignment) fail("an access of %llu bytes is misaligned", alignment);
  if (space == Space::shared && unsigned(address) >> 19) fail("an address is not in shared memory");
  char* pointer = space == Space::shared ? emulator::shared_origin() + unsigned(address)
                                         : reinterpret_cast<char*>(address);
  if (nbytes) emulator::check_access(pointer, nbytes, is_write);
  return pointer;
}

// Calls `Request::combine` once, with the requests of all 32 lanes.
template <class Request>
void in_whole_warp(Request request) {
  emulator::in_warp(~0u, &request, [](void* const* requests) {
    Request* lanes[32];
    for (int i = 0; i < 32; ++i)
      if (!(lanes[i] = static_cast<Request*>(requests[i])))
        fail("an `.aligned` instruction runs without lane %d", i);
    Request::combine(lanes);
  });
}

struct Mma {
  Type type;
  const Register* d;
  const Bits *a, *b, *c;

  static void combine(Mma* const* lanes) {
    double a[16][16], b[8][16];
    for (int lane = 0; lane < 32; ++lane) {
      const Mma& mine = *lanes[lane];
      for (int i = 0; i < 8; ++i) {
        const int k = lane % 4 * 2 + i % 2;
        a[lane / 4 + i / 2 % 2 * 8][k + i / 4 * 8] = decode(mine.type, mine.a[i / 2], i % 2);
        if (i < 4) b[lane / 4][k + i / 2 * 8] = decode(mine.type, mine.b[i / 2], i % 2);
      }
    }
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 4; ++i) {
        double sum = decode(Type::f32, lanes[lane]->c[i]);
        for (int k = 0; k < 16; ++k) sum += a[lane / 4 + i / 2 * 8][k] * b[lane % 4 * 2 + i % 2][k];
        lanes[lane]->d[i].bits = std::bit_cast<unsigned>(float(sum));
      }
    }
  }
};

struct LoadMatrices {
  bool transposed;
  Registers to;
  Bits address;

  static void combine(LoadMatrices* const* lanes) {
    for (unsigned matrix = 0; matrix < lanes[0]->to.size(); ++matrix) {
      unsigned short rows[8][8];
      for (int row = 0; row < 8; ++row)
        memcpy(rows[row], checked(Space::shared, lanes[8 * matrix + row]->address, 16, 16, 0), 16);
      for (int lane = 0; lane < 32; ++lane) {
        const int i = lane / 4, j = lane % 4 * 2;
        lanes[lane]->to.begin()[matrix].bits = lanes[0]->transposed
                                                   ? rows[j][i] | Bits(rows[j + 1][i]) << 16
                                                   : rows[i][j] | Bits(rows[i][j + 1]) << 16;
      }
    }
  }
};

struct Copy {
  char* to;
  char bytes[16];
  Bits nbytes, later_commits;
};
std::vector<Copy> copies[1024];  // by thread

struct Mbarrier {
  unsigned short arrivals, pending;
  unsigned phase;
};

Mbarrier& mbarrier_at(Bits address) {
  return *reinterpret_cast<Mbarrier*>(checked(Space::shared, address, 8, 8, true));
}

}  // namespace

double decode(Type type, Bits packed, int index) {
  const Layout& f = kLayouts[int(type)];
  const Bits whole = packed >> index * f.bits(), code = low_bits(whole, f.bits() - 1);
  const int exponent = code >> f.fraction_bits;
  double size = (low_bits(code, f.fraction_bits) | Bits(exponent > 0) << f.fraction_bits) *
                power_of_two(std::max(exponent, 1) - f.bias() - f.fraction_bits);
  if (code > f.largest) size = f.has_infinity && code == f.largest + 1 ? INFINITY : NAN;
  return whole >> (f.bits() - 1) & 1 ? -size : size;
}

void load(Space space, int bits, Registers to, Bits address) {
  const Bits nbytes = bits / 8 * to.size();
  const char* from = checked(space, address, nbytes, nbytes, false);
  for (Register each : to) each.bits = 0, memcpy(&each.bits, from, bits / 8), from += bits / 8;
}

void store(Space space, int bits, Bits address, Values values) {
  const Bits nbytes = bits / 8 * values.size();
  char* to = checked(space, address, nbytes, nbytes, true);
  for (Bits value : values) memcpy(to, &value, bits / 8), to += bits / 8;
}

void move(int bits, Registers to, Values from) {
  const int from_bits = bits / from.size(), to_bits = bits / to.size();
  Bits whole = 0;
  for (unsigned i = 0; i < from.size(); ++i)
    whole |= low_bits(from.begin()[i], from_bits) << i * from_bits;
  for (unsigned i = 0; i < to.size(); ++i)
    to.begin()[i].bits = low_bits(whole >> i * to_bits, to_bits);
}

Bits permute(Bits low, Bits high, Bits selector) {
  const Bits bytes = high << 32 | low_bits(low, 32);
  Bits result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const Bits byte = bytes >> selector % 8 * 8 & 0xFF;
    result |= (selector & 8 ? byte / 128 * 0xFF : byte) << 8 * i;
  }
  return result;
}

Bits logic(Bits a, Bits b, Bits c, Bits table) {
  Bits result = 0;
  for (int row = 0; row < 8; ++row)
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return low_bits(result, 32);
}

Bits convert(Type to, Type from, int count, Rounding rounding, bool saturates, Values sources) {
  Bits result = 0;
  for (int i = 0; i < count; ++i) {
    const double value = sources.size() == 1 ? decode(from, *sources.begin(), i)
                                             : decode(from, sources.begin()[count - 1 - i]);
    result |= encode(to, value, rounding, saturates) << i * kLayouts[int(to)].bits();
  }
  return result;
}

Bits arithmetic(Operation operation, Type type, int count, Bits a, Bits b, Bits c) {
  Bits result = 0;
  for (int i = 0; i < count; ++i) {
    const double x = decode(type, a, i), y = decode(type, b, i);
    double value = NAN;
    switch (operation) {
      case Operation::add:
        value = x + y;
        break;
      case Operation::sub:
        value = x - y;
        break;
      case Operation::mul:
        value = x * y;
        break;
      case Operation::fma:
        value = x * y + decode(type, c, i);
        break;
      case Operation::max:
        value = fmax(x, y);
        break;
      case Operation::min:
        value = fmin(x, y);
        break;
      case Operation::max_magnitude:  // max.NaN.xorsign.abs
        if (!isnan(x) && !isnan(y))
          value = fmax(fabs(x), fabs(y)) * (signbit(x) == signbit(y) ? 1 : -1);
    }
    result |= encode(type, value) << i * kLayouts[int(type)].bits();
  }
  return result;
}

void mma(Type type, Registers d, Values a, Values b, Values c) {
  in_whole_warp(Mma{type, d.begin(), a.begin(), b.begin(), c.begin()});
}

void load_matrices(bool transposed, Registers to, Bits address) {
  in_whole_warp(LoadMatrices{transposed, to, address});
}

void start_copy(Bits to, Bits from, Bits nbytes, Bits source_bytes) {
  if (source_bytes > nbytes) fail("cp.async reads %llu bytes of %llu", source_bytes, nbytes);
  Copy copy{checked(Space::shared, to, nbytes, nbytes, true), {}, nbytes, 0};
  memcpy(copy.bytes, checked(Space::global, from, nbytes, source_bytes, false), source_bytes);
  memset(copy.to, 0xFF, nbytes);  // The old contents are gone, and the new ones have not landed.
  copies[threadIdx.x].push_back(copy);
}

void commit_copies() {
  for (Copy& copy : copies[threadIdx.x]) ++copy.later_commits;
}

void finish_copies(Bits groups_left) {
  std::erase_if(copies[threadIdx.x], [&](const Copy& copy) {
    return copy.later_commits > groups_left && memcpy(copy.to, copy.bytes, copy.nbytes);
  });
}

void finish_all_copies() { commit_copies(), finish_copies(0); }

void forget_copies() { copies[threadIdx.x].clear(); }

void mbarrier_init(Bits address, Bits arrivals) {
  Mbarrier& barrier = mbarrier_at(address);
  barrier.arrivals = barrier.pending = arrivals, barrier.phase = 0;
}

void mbarrier_arrive(Bits address) {
  Mbarrier& barrier = mbarrier_at(address);
  if (--barrier.pending == 0) barrier.pending = barrier.arrivals, barrier.phase ^= 1;
  emulator::note_progress();
}

bool mbarrier_test(Bits address, Bits parity) {
  const bool is_complete = mbarrier_at(address).phase != parity;
  is_complete ? emulator::note_progress() : emulator::yield();
  return is_complete;
}

}  // namespace ptx
