// Walks along a row. A walk hands each member of a team its places, and an operand called
// with a place gives the values there.
//
// `Resident` holds a row in registers and needs whole, aligned vectors. `Streaming` takes any
// row, and reads it again in each pass. Both deal a row out alike, so they give the same bits.
#pragma once
#include "team.cuh"

// A whole vector, which is a thread's `slot`th.
struct Whole {
    using Values = Vector<Real, VECTOR>;
    int slot, column;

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

    template <class N = Real> INLINE Vector<N, VECTOR> operator()(Whole at) const {
        return Packed<T>::load(start + at.column * SIZE<T>).template values<N>();
    }
    template <class N, int LENGTH> INLINE Vector<N, LENGTH> operator()(Ragged<N, LENGTH> at) const {
        const char* first = start + at.column * step;
        if constexpr (LENGTH == VECTOR) {
            if (step == SIZE<T> && at.is_vector(first)) return Packed<T>::load(first).template values<N>();
        }
        return Vector<N, LENGTH>::of([&](int j) {
            return N(j < at.count ? read_scalar<T>(first + j * at.pitch * step) : 0);
        });
    }
    template <class Place> INLINE auto otherwise(Real absent, Place at) const {
        return present ? (*this)(at) : typename Place::Values(absent);
    }
};

INLINE Line<Parameter> parameter(const Job& job, Input which) {
    return {job.inputs[which], job.strides[which].column, job.inputs[which] != nullptr};
}

// Where a row lies in the inputs and outputs that have x's shape.
struct Row {
    const Job& job;
    Index number, outer;

    INLINE Row(const Job& job, Index number)
        : job(job), number(number), outer(number < job.run ? 0 : number / job.run) {}

    INLINE Line<Element> operator[](Input which) const {
        const Strides& strides = job.strides[which];
        const Index offset = outer * strides.outer + (number - outer * job.run) * strides.row;
        return {job.inputs[which] + offset, strides.column, job.inputs[which] != nullptr};
    }

    INLINE char* address(Output which, Index column) const {
        return job.outputs[which] + (number * job.width + column) * SIZE<Element>;
    }
    INLINE void store(Output which, Whole at, Whole::Values values) const {
        Packed<Element>::of(values).store(address(which, at.column));
    }
    template <class N, int LENGTH>
    INLINE void store(Output which, Ragged<N, LENGTH> at, Vector<N, LENGTH> values) const {
        char* first = address(which, at.column);
        if constexpr (LENGTH == VECTOR) {
            if (at.is_vector(first)) return Packed<Element>::of(values).store(first);
        }
#pragma unroll
        for (int j = 0; j < LENGTH; ++j)
            if (j < at.count) write_scalar<Element>(first + j * at.pitch * SIZE<Element>, values.at[j]);
    }
};

template <int SLOTS> struct Resident {
    using Number = Real;
    const Team& team;
    int width;

    INLINE Resident(const Team& team, Index width) : team(team), width(width) {}

    INLINE int column(int slot) const { return (team.member + slot * team.size) * VECTOR; }

    template <class F> INLINE void each(F visit) const {
#pragma unroll
        for (int slot = 0; slot < SLOTS; ++slot)
            if (column(slot) < width) visit(Whole{slot, column(slot)});
    }

    // No load waits for a branch or for another load, so all are in flight together.
    INLINE Packed<Element> fetch(Line<Element> line, int slot) const {
        const char* address = line.start + column(slot) * SIZE<Element>;
        return Packed<Element>::from([&](int) { return column(slot) < width ? read_once(address) : uint4{}; });
    }

    struct Kept {
        const Resident& walk;
        Packed<Element> slots[SLOTS];

        INLINE Whole::Values operator()(Whole at) const { return slots[at.slot].template values<Real>(); }

        INLINE void add(Line<Element> addend) {
#pragma unroll
            for (int slot = 0; slot < SLOTS; ++slot) {
                const auto other = walk.fetch(addend, slot).template values<Real>();
                slots[slot] = Packed<Element>::of((*this)(Whole{slot}) + other);
            }
        }
    };

    INLINE Kept keep(Line<Element> line) const {
        Kept kept{*this};
#pragma unroll
        for (int slot = 0; slot < SLOTS; ++slot) kept.slots[slot] = fetch(line, slot);
        return kept;
    }
};

template <class N, int LENGTH> struct Streaming {
    using Number = N;
    const Team& team;
    Index width;

    INLINE Streaming(const Team& team, Index width) : team(team), width(width) {}

    template <class F> INLINE void each(F visit) const {
        // Rows of broken vectors are seldom aligned. Neighbours then take neighbouring columns.
        const bool whole = width % LENGTH == 0;
        const int pitch = whole ? 1 : team.size, stretch = team.size * LENGTH;
#pragma unroll 1
        for (Index column = team.member * (whole ? LENGTH : 1); column < width; column += stretch) {
            const int left = min(width - column, Index(stretch));
            int count = 0;
#pragma unroll
            for (int j = 0; j < LENGTH; ++j) count += j * pitch < left;
            visit(Ragged<N, LENGTH>{column, pitch, count});
        }
    }

    struct Kept {
        Line<Element> line, addend;

        INLINE Vector<N, LENGTH> operator()(Ragged<N, LENGTH> at) const {
            const Ragged<Holder<Element>, LENGTH> held{at.column, at.pitch, at.count};
            auto values = line(held);
            if (addend.present) {
                const auto sums = values + addend(held);
                values = values.of([&](int j) { return round_to<Element>(sums.at[j]); });
            }
            return Vector<N, LENGTH>::of([&](int j) { return N(values.at[j]); });
        }
        INLINE void add(Line<Element> other) { addend = other; }
    };

    INLINE Kept keep(Line<Element> line) const { return {line, {}}; }
};

using Quick = Either<(VECTORS > 0), Resident<VECTORS>, Streaming<Real, VECTOR>>;
using Careful = Streaming<Wide, 1>;

// Calls attempt(walk, row) for each row, and again with a careful walk if it returns false.
template <class F> INLINE void each_row(const Job& job, const Team& team, F attempt) {
    team.each_row(job, [&](Index number, bool present) {
        const Row row(job, number);
        const bool failed = !attempt(Quick(team, present ? job.width : 0), row) && present;
        if (team.wanted(failed)) attempt(Careful(team, failed ? job.width : 0), row);
    });
}
