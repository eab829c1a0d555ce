// Where a row lies, and the places along it that a thread takes.
#pragma once
#include "team.cuh"

// Eight neighbours take one cache line after another. The distance between a thread's vectors
// is then a constant, and their addresses cost no registers.
constexpr int GROUP = 8, STRIDE = GROUP * VECTOR;

INLINE unsigned first_column(const Team& team, int slots) {
    return (unsigned(team.member) / GROUP * GROUP * slots + unsigned(team.member) % GROUP) * VECTOR;
}

// A whole vector: the `slot`th of a thread whose vectors begin at the column `first`.
struct Whole {
    using Values = Vector<Real, VECTOR>;
    int first, slot;

    INLINE int column() const { return first + slot * STRIDE; }
    template <int BYTES, class Byte> INLINE Byte* in(Byte* row) const {
        return row + unsigned(first * BYTES) + slot * STRIDE * BYTES;
    }
    INLINE Values unpadded(Values values) const { return values; }
};

// Values `pitch` columns apart, of which the first `count` lie inside the row.
template <class N, int LENGTH> struct Ragged {
    using Values = Vector<N, LENGTH>;
    Index column;
    int pitch, count;

    INLINE Values unpadded(Values values) const {
        return Values::of([&](int j) { return j < count ? values.at[j] : N(0); });
    }
    INLINE bool is_vector(const char* address) const {
        return pitch == 1 && count == VECTOR && bit_cast<Index>(address) % VECTOR_BYTES == 0;
    }
};

// One row of an input.
template <class T> struct Line {
    const char* start;
    Index step;
    bool present;

    template <class N, int LENGTH> INLINE Vector<N, LENGTH> operator()(Ragged<N, LENGTH> at) const {
        const char* first = start + at.column * step;
        if constexpr (LENGTH == VECTOR) {
            if (step == SIZE<T> && at.is_vector(first))
                return Packed<T>::load(first).template values<N>();
        }
        return Vector<N, LENGTH>::of([&](int j) {
            return N(j < at.count ? read_scalar<T>(first + j * at.pitch * step) : 0);
        });
    }
};

// An operand that this variant cannot have is known to be absent, and takes no register.
template <class T> INLINE Line<T> only_if(bool possible, Line<T> line) {
    return possible ? line : Line<T>{};
}

INLINE Line<Parameter> parameter(const Job& job, Input which) {
    return {job.inputs[which], job.strides[which].column, job.inputs[which] != nullptr};
}

// offset + gamma.
template <class Values> INLINE Values with_offset(const Job& job, Values gamma) {
    if constexpr (OFFSET) return gamma + Values(Real(job.offset));
    else return gamma;
}

// Where a row lies in the inputs and outputs that have x's shape.
struct Row {
    const Job& job;
    Index number, outer;

    INLINE Row(const Job& job, Index number)
        : job(job), number(number), outer(number < job.run ? 0 : number / job.run) {}

    template <class T> INLINE Line<T> input(Input which) const {
        const Strides& strides = job.strides[which];
        const Index offset = number * strides.row + outer * strides.jump;
        return {job.inputs[which] + offset, strides.column, job.inputs[which] != nullptr};
    }

    template <class T> INLINE char* address(Output which, Index column) const {
        const Index element = ACROSS ? (outer * (job.width - 1) + column) * job.run + number
                                     : number * job.width + column;
        return job.outputs[which] + element * SIZE<T>;
    }
    template <class T> INLINE void store(Output which, Whole at, Whole::Values values) const {
        Packed<T>::of(values).store(at.in<SIZE<T>>(address<T>(which, 0)));
    }
    template <class T, class N, int LENGTH>
    INLINE void store(Output which, Ragged<N, LENGTH> at, Vector<N, LENGTH> values) const {
        char* first = address<T>(which, at.column);
        if constexpr (LENGTH == VECTOR && !ACROSS) {
            if (at.is_vector(first)) return Packed<T>::of(values).store(first);
        }
#pragma unroll
        for (int j = 0; j < LENGTH; ++j) {
            if (j >= at.count) continue;
            if constexpr (ACROSS) write_scalar<T>(first + j * job.run * SIZE<T>, values.at[j]);
            else write_scalar<T>(first + j * at.pitch * SIZE<T>, values.at[j]);
        }
    }
};
