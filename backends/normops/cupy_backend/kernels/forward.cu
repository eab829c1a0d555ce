// The forward kernel, for every operation and dtype.
#include "statistics.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1) normops_forward(const Job job) {
    Team team(job);
    const auto gamma = parameter(job, GAMMA), beta = parameter(job, BETA);
    on_row(job, team, Index(blockIdx.x) * job.teams, [&](const auto& walk, const Row& row) {
        const auto residual = row[RESIDUAL];
        auto x = walk.keep(row[X]);
        if (residual.present) x.add(residual);
        const auto measured = measure<Element>(job, team, walk, x);
        if (!measured.in_range) return false;
        walk.each([&](auto at) {
            const auto values = x(at);
            const auto xhat = measured.standardise(values);
            row.store(Y, at, fma(xhat, gamma.otherwise(1, at), beta.otherwise(0, at)));
            if (residual.present) row.store(SUM, at, values);
        });
        return true;
    });
}
