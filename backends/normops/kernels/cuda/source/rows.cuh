// Walks along a row. A walk hands each member of a team its places, and an operand called
// with a place gives the values there.
//
// `Resident` holds a row in registers and needs whole, aligned vectors. `Streaming` takes any
// row, and reads it again in each pass. Both deal a row out alike, so they give the same bits.
// Rows that lie side by side (ACROSS) are streamed by teams of one, so a warp reads across them.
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

    // The values of an operand that is 0 or 1 where it is absent.
    template <class Place> INLINE auto otherwise(int absent, Place at) const {
        return present ? (*this)(at) : typename Place::Values(absent);
    }
    INLINE Whole::Values otherwise(int absent, Whole at) const {
        const uint4 filler = absent ? ones(T()) : uint4{};
        const auto part = [&](int offset) {
            return present ? read<uint4>(at.in<SIZE<T>>(start) + offset) : filler;
        };
        return Packed<T>::from(part).template values<Real>();
    }
};

INLINE Line<Parameter> parameter(const Job& job, Input which) {
    return {job.inputs[which], job.strides[which].column, job.inputs[which] != nullptr};
}

// offset + gamma.
struct Scale {
    Line<Parameter> gamma;
    Real offset;

    INLINE explicit Scale(const Job& job) : gamma(parameter(job, GAMMA)), offset(Real(job.offset)) {}

    template <class Place> INLINE auto operator()(Place at) const {
        if constexpr (OFFSET) return gamma.otherwise(1, at) + typename Place::Values(offset);
        else return gamma.otherwise(1, at);
    }
};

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

template <int SLOTS> struct Resident {
    using Number = Real;
    int first, width;

    INLINE Resident(const Job&, const Team& team, Index width)
        : first(afresh(first_column(team, SLOTS))), width(width) {}

    INLINE bool has(int slot) const { return slot * STRIDE < width - first; }

    template <class F> INLINE void each(F visit) const {
#pragma unroll
        for (int slot = 0; slot < SLOTS; ++slot)
            if (has(slot)) visit(Whole{first, slot});
    }

    // No load waits for a branch or for another load, so all are in flight together.
    template <class T> INLINE Packed<T> fetch(Line<T> line, int slot) const {
        const char* address = Whole{first, slot}.in<SIZE<T>>(line.start);
        return Packed<T>::from(
            [&](int offset) { return has(slot) ? read_once(address + offset) : uint4{}; });
    }

    template <class T> struct Kept {
        const Resident& walk;
        Packed<T> slots[SLOTS];

        INLINE Whole::Values operator()(Whole at) const {
            return slots[at.slot].template values<Real>();
        }

        INLINE void add(Line<T> addend) {
#pragma unroll
            for (int slot = 0; slot < SLOTS; ++slot) {
                const auto other = walk.fetch(addend, slot).template values<Real>();
                slots[slot] = Packed<T>::of((*this)(Whole{walk.first, slot}) + other);
            }
        }
    };

    template <class T> INLINE Kept<T> keep(Line<T> line) const {
        Kept<T> kept{*this};
#pragma unroll
        for (int slot = 0; slot < SLOTS; ++slot) kept.slots[slot] = fetch(line, slot);
        return kept;
    }

    // In the stream's dtype, so that a residual can be added in place.
    template <class T> INLINE Kept<Stream> keep_as_stream(Line<T> line) const {
        if constexpr (SIZE<T> == SIZE<Stream>) {
            return keep(line);
        } else {
            const auto narrow = keep(line);
            Kept<Stream> kept{*this};
#pragma unroll
            for (int slot = 0; slot < SLOTS; ++slot)
                kept.slots[slot] = Packed<Stream>::of(narrow(Whole{first, slot}));
            return kept;
        }
    }
};

template <class N, int LENGTH> struct Streaming {
    using Number = N;
    const Job& job;
    const Team& team;
    Index width;

    template <class F> INLINE void each(F visit) const {
        // Rows of broken vectors are seldom aligned. Neighbours then take neighbouring columns.
        const bool whole = !ACROSS && LENGTH == VECTOR && width % VECTOR == 0;
        const int pitch = whole ? 1 : team.size, slots = whole ? job.slots : 1;
        Index column = whole ? Index(first_column(team, slots)) : team.member;
#pragma unroll 1
        for (int slot = 1; column < width; ++slot) {
            const int left = min(width - column, Index(pitch * LENGTH));
            int count = 0;
#pragma unroll
            for (int j = 0; j < LENGTH; ++j) count += j * pitch < left;
            visit(Ragged<N, LENGTH>{column, pitch, count});
            column += STRIDE;
            if (slot == slots) column += (team.size * LENGTH - STRIDE) * slots, slot = 0;
        }
    }

    template <class T> struct Kept {
        Line<T> line;
        Line<Stream> addend;

        INLINE Vector<N, LENGTH> operator()(Ragged<N, LENGTH> at) const {
            const Ragged<Holder<Element>, LENGTH> held{at.column, at.pitch, at.count};
            auto values = line(held);
            if (addend.present) {
                const auto sums = values + addend(held);
                values = values.of([&](int j) { return round_to<Stream>(sums.at[j]); });
            }
            return Vector<N, LENGTH>::of([&](int j) { return N(values.at[j]); });
        }
        INLINE void add(Line<Stream> other) { addend = other; }
    };

    template <class T> INLINE Kept<T> keep(Line<T> line) const { return {line, {}}; }
    INLINE Kept<Element> keep_as_stream(Line<Element> line) const { return keep(line); }
};

using Quick = Either<(VECTORS > 0), Resident<VECTORS>, Streaming<Real, VECTOR>>;
using Careful = Streaming<Wide, 1>;

// Calls attempt(walk, row) for the team's row, of those that the block takes from `first` on.
// If that returns false, it is called again with a careful walk.
template <class F> INLINE void on_row(const Job& job, const Team& team, Index first, F attempt) {
    const Row row(job, afresh(first + team.number));
    const bool present = row.number < job.rows;
    const bool failed = !attempt(Quick{job, team, present ? job.width : 0}, row) && present;
    if (team.wanted(failed)) attempt(Careful{job, team, failed ? job.width : 0}, row);
}
