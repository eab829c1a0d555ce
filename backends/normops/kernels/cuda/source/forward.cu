// The forward kernel, for every operation and dtype.
#include "statistics.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1) normops_forward(const Job job) {
    Team team(job);
    const Scale scale(job);
    const auto beta = parameter(job, BETA);
    on_row(job, team, Index(blockIdx.x) * job.teams, [&](const auto& walk, const Row& row) {
        const auto residual = row.input<Stream>(RESIDUAL);
        auto x = walk.keep_as_stream(row.input<Element>(X));
        if (residual.present) x.add(residual);
        const auto measured = measure<Stream>(job, team, walk, x);
        if (!measured.in_range) return false;
        walk.each([&](auto at) {
            const auto values = x(at);
            const auto xhat = measured.standardise(values);
            row.store<Element>(Y, at, fma(xhat, scale(at), beta.otherwise(0, at)));
            if (residual.present) row.store<Stream>(SUM, at, values);
        });
        return true;
    });
}
