// The variant being compiled, and the one argument of every kernel. job.py is the other side.
#pragma once
#include "machine.cuh"

using Index = long long;

using float64 = double;
using float32 = float;
struct float16 {};
struct bfloat16 {};

template <class T> constexpr int SIZE = sizeof(T) == 1 ? 2 : sizeof(T);

template <bool FIRST, class A, class B> struct Choice {
    using Type = A;
};
template <class A, class B> struct Choice<false, A, B> {
    using Type = B;
};
template <bool FIRST, class A, class B> using Either = typename Choice<FIRST, A, B>::Type;

using Element = ELEMENT;      // Of the data: a forward's x, y and dy.
using Stream = STREAM;        // Of the residual, the sum and their gradients. It may be wider.
using Parameter = PARAMETER;  // Of gamma, beta and their gradients. It is never narrower.
using Real = Either<SIZE<Parameter> == 8, double, float>;

constexpr int WARP = 32;
constexpr int VECTOR_BYTES = 16;
constexpr int VECTOR = VECTOR_BYTES / SIZE<Element>;

// What a forward does besides adding a residual and normalising. The last two quantize.
enum class Step { none, gate, gate_first, modulation, float8_e4m3fn, int8 };
constexpr bool QUANTIZES = STEP == Step::float8_e4m3fn || STEP == Step::int8;

enum Input {
    X, RESIDUAL, GAMMA, BETA, SHIFT,
    GATE = RESIDUAL, SCALE = RESIDUAL, STATIC_SCALE = BETA, DY = RESIDUAL, DRESIDUAL = BETA,
};
enum Output { Y, ROW_SCALES, SUM, DX = Y, DGAMMA, DBETA };

INLINE bool rarely(bool holds) { return __builtin_expect(holds, false); }

// In bytes. After each run of rows, `jump` comes on top of the row stride.
struct Strides {
    Index jump, row, column;
};

struct Job {
    const char* inputs[5];  // Null where absent.
    char* outputs[3];       // Contiguous.
    char* scratch;
    double eps;
    Strides strides[5];
    Index rows, width, run;
    Index shares;                        // Partial sums of each column.
    Index quick_offset, careful_offset;  // Of the rows' statistics in the scratch.
    Index segment;                       // Columns that are summed apart; at most the width.
    Index sums_offset;                   // Of the segments' sums in the scratch.
    double per_element;                  // 1 / width.
    double offset;                       // It is added to gamma, in a variant with OFFSET.
    int team, team_bits;                 // Threads for each row, and the bits that count them.
    int teams;                           // In each block.
    int slots;                           // Vectors that a thread takes from one stretch of a row.
    int subtracts_mean;
    int gathering;  // Whether the kernel only makes partial sums, for the next launch to add up.
    int parts;      // Blocks that share a row, each with its own segments.
    int tile;       // Columns that a block of the columns kernel takes.

    // A variant that gathers the column sums has registers for dbeta only if there is one.
    INLINE bool centred() const {
        if (STEP != Step::none) return STEP == Step::modulation;
        return SUMS ? SUMS == 2 : subtracts_mean;
    }
};
static_assert(sizeof(Job) == JOB_BYTES, "job.py packs another layout");
