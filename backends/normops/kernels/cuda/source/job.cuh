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

enum Input { X, RESIDUAL, GAMMA, BETA, DY = RESIDUAL, DRESIDUAL = BETA };
enum Output { Y, SUM, DX = Y, DGAMMA, DBETA };

// In bytes. After each run of rows, `jump` comes on top of the row stride.
struct Strides {
    Index jump, row, column;
};

struct Job {
    const char* inputs[4];  // Null where absent.
    char* outputs[3];       // Contiguous.
    char* scratch;
    double eps;
    Strides strides[4];
    Index rows, width, run;
    Index shares;                        // Partial sums of each column.
    Index quick_offset, careful_offset;  // Of the rows' statistics in the scratch.
    double per_element;                  // 1 / width.
    double offset;                       // It is added to gamma, in a variant with OFFSET.
    int team, team_bits;                 // Threads for each row, and the bits that count them.
    int teams;                           // In each block.
    int slots;                           // Vectors that a thread takes from one stretch of a row.
    int subtracts_mean;
    int gathering;  // Whether the columns kernel makes partial sums, or adds them up.

    // A variant that gathers the column sums has registers for dbeta only if there is one.
    INLINE bool centred() const { return SUMS ? SUMS == 2 : subtracts_mean; }
};
static_assert(sizeof(Job) == JOB_BYTES, "job.py packs another layout");
