// Walks along a row. A walk hands each member of a team its places, and an operand called
// with a place gives the values there.
//
// `Resident` holds a row in registers and needs whole, aligned vectors. `Streaming` takes any
// row, and reads it again in each pass. Both deal a row out alike, so they give the same bits.
// Rows that lie side by side (ACROSS) are streamed by teams of one, so a warp reads across them.
#pragma once
#include "rows.cuh"
#include "silu.cuh"

// A few very wide rows are each shared among several blocks.
INLINE int parts(const Job& job) { return VECTORS ? 1 : job.parts; }
INLINE int part(const Job& job) { return blockIdx.x % parts(job); }
INLINE Index first_row(const Job& job) { return Index(blockIdx.x / parts(job)) * job.teams; }

template <int SLOTS> struct Resident {
    using Number = Real;
    static constexpr bool ROOMY = SLOTS <= 8;  // Whether the row leaves registers for early loads.
    int first, width;

    INLINE Resident(const Job&, const Team& team, Index width)
        : first(afresh(first_column(team, SLOTS))), width(width) {}

    INLINE bool has(int slot) const { return slot * STRIDE < width - first; }
    INLINE bool only_gathers() const { return false; }

    // `later` are the operands of that kind which the visits use.
    template <class F, class... L> INLINE void each(F visit, L&... later) const {
#pragma unroll
        for (int slot = 0; slot < SLOTS; ++slot) {
            (later.reach(slot), ...);
            if (has(slot)) visit(Whole{first, slot});
        }
    }
    template <class F, class... L> INLINE void each_own(F visit, L&... later) const {
        each(visit, later...);
    }

    template <class S, class F> INLINE S total(Team& team, bool, F sums_along) const {
        return team.total(sums_along(*this));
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

        // Replaces each vector by combine(it, the other's).
        template <class U, class F> INLINE void merge(Line<U> line, F combine) {
            constexpr int TOGETHER = ROOMY ? SLOTS : EARLY;
#pragma unroll
            for (int start = 0; start < SLOTS; start += TOGETHER) {
                Packed<U> others[TOGETHER];
#pragma unroll
                for (int i = 0; i < TOGETHER; ++i) others[i] = walk.fetch(line, start + i);
#pragma unroll
                for (int i = 0; i < TOGETHER; ++i) {
                    const auto own = slots[start + i].template values<Real>();
                    slots[start + i] = Packed<T>::of(combine(own, others[i].template values<Real>()));
                }
            }
        }
        INLINE void add(Line<T> addend) {
            merge(addend, [](auto a, auto b) { return a + b; });
        }
        INLINE void gate(Line<Element> gates) {
            merge(gates, [](auto a, auto b) { return gated_input(a, b); });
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

    // An operand that is needed only after a sum. Its loads are in flight with those of the row,
    // as far as EARLY vectors have room. The others follow in groups of that many.
    template <class T> struct Later {
        static constexpr int ROOM_FOR = EARLY > Packed<T>::PARTS ? EARLY / Packed<T>::PARTS : 1;
        static constexpr int HELD = ROOM_FOR < SLOTS ? ROOM_FOR : SLOTS;
        const Resident& walk;
        Line<T> line;
        int absent;
        Packed<T> slots[HELD];

        INLINE void fetch(int start) {
#pragma unroll
            for (int i = 0; i < HELD; ++i) {
                const char* address = Whole{walk.first, start + i}.in<SIZE<T>>(line.start);
                const bool exists = line.present & walk.has(start + i);
                slots[i] = Packed<T>::from([&](int offset) {
                    return exists ? read_now(address + offset) : absent ? ones(T()) : uint4{};
                });
            }
        }
        INLINE void reach(int slot) {
            if ((slot || !ROOMY) && slot % HELD == 0) fetch(slot);
        }
        // For another pass.
        INLINE void rewind() {
            if (HELD < SLOTS && ROOMY) fetch(0);
        }
        INLINE Whole::Values operator()(Whole at) const {
            return slots[at.slot % HELD].template values<Real>();
        }
    };

    // Where the operand is absent, its values are `absent`: 0 or 1.
    template <class T> INLINE Later<T> later(Line<T> line, int absent) const {
        Later<T> operand{*this, line, absent};
        if (ROOMY) operand.fetch(0);
        return operand;
    }
};

template <class N, int LENGTH> struct Streaming {
    using Number = N;
    const Job& job;
    const Team& team;
    Index width;
    Index start = 0, stop = width;

    // Whether this launch only saves the sums of the row's segments.
    INLINE bool only_gathers() const { return job.gathering; }

    template <class F, class... L> INLINE void each(F visit, L&...) const {
        // Rows of broken vectors are seldom aligned. Neighbours then take neighbouring columns.
        const bool whole = !ACROSS && LENGTH == VECTOR && width % VECTOR == 0;
        const int pitch = whole ? 1 : team.size, slots = whole ? job.slots : 1;
        Index column = start + (whole ? Index(first_column(team, slots)) : team.member);
#pragma unroll 1
        for (int slot = 1; column < stop; ++slot) {
            const int left = min(stop - column, Index(pitch * LENGTH));
            int count = 0;
#pragma unroll
            for (int j = 0; j < LENGTH; ++j) count += j * pitch < left;
            visit(Ragged<N, LENGTH>{column, pitch, count});
            column += STRIDE;
            if (slot == slots) column += (team.size * LENGTH - STRIDE) * slots, slot = 0;
        }
    }

    INLINE Streaming segment(Index number) const {
        return {job, team, width, number * job.segment, min(width, (number + 1) * job.segment)};
    }

    // The places of this block's own segments.
    template <class F, class... L> INLINE void each_own(F visit, L&...) const {
#pragma unroll 1
        for (Index number = part(job); number * job.segment < width; number += parts(job))
            segment(number).each(visit);
    }

    // The sums along the row. A very wide one is summed by segments, which gives the same bits
    // whether one block takes them in turn, or an earlier launch has saved those of a `first_try`.
    template <class S, class F> INLINE S total(Team& exchange, bool first_try, F sums_along) const {
        if constexpr (!QUICK<N> || ACROSS) return exchange.total(sums_along(*this));
        else {
            const bool divided = job.segment < job.width;
            const Index count = divided ? (job.width + job.segment - 1) / job.segment : 1;
            char* saved = job.scratch + job.sums_offset + first_row(job) * count * sizeof(S);
            S sums{};
            if (first_try && job.parts > 1 && !job.gathering) {
#pragma unroll 1
                for (Index number = team.member; number < count; number += team.size)
                    sums.add(read_words<S>(saved + number * sizeof(S)));
                return exchange.total(sums);
            }
            const int step = job.gathering ? job.parts : 1;
#pragma unroll 1
            for (Index number = job.gathering ? part(job) : 0; number < count; number += step) {
                const S own = exchange.total(sums_along(segment(number)));
                if (!divided) return own;
                if (int(number) % team.size != team.member) continue;
                if (job.gathering) write_words(saved + number * sizeof(S), own);
                sums.add(own);
            }
            return exchange.total(sums);
        }
    }

    template <class T> struct Kept {
        Line<T> line;
        Line<Stream> addend;
        Line<Element> gates;

        INLINE Vector<N, LENGTH> operator()(Ragged<N, LENGTH> at) const {
            if (STEP == Step::gate_first) return gated_input(line(at), gates(at));
            const Ragged<Holder<Element>, LENGTH> held{at.column, at.pitch, at.count};
            auto values = line(held);
            if (addend.present) {
                const auto sums = values + addend(held);
                values = values.of([&](int j) { return round_to<Stream>(sums.at[j]); });
            }
            return Vector<N, LENGTH>::of([&](int j) { return N(values.at[j]); });
        }
        INLINE void add(Line<Stream> other) { addend = other; }
        INLINE void gate(Line<Element> other) { gates = other; }
    };

    template <class T> INLINE Kept<T> keep(Line<T> line) const { return {line, {}, {}}; }
    INLINE Kept<Element> keep_as_stream(Line<Element> line) const { return keep(line); }

    template <class T> struct Later {
        Line<T> line;
        int absent;

        INLINE void fetch(int) {}
        INLINE void rewind() {}
        INLINE Vector<N, LENGTH> operator()(Ragged<N, LENGTH> at) const {
            return line.present ? line(at) : Vector<N, LENGTH>(N(absent));
        }
    };

    template <class T> INLINE Later<T> later(Line<T> line, int absent) const {
        return {line, absent};
    }
};

template <class Walk> constexpr bool RESIDENT = false;
template <int SLOTS> constexpr bool RESIDENT<Resident<SLOTS>> = true;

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
