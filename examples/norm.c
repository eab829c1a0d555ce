/* LayerNorm in plain C. examples/in_c.py makes a backend of it. */

#include <math.h>
#include <stdint.h>

#ifndef LANES /* Sums are kept in this many parts, which the compiler turns into vectors. */
#define LANES 16
#endif

/* The sum over a row of (a - shift) * (b - shift), or of a alone if there is no b. */
static float row_sum(const float *a, const float *b, float shift, int64_t width) {
    float parts[LANES] = {0}, total = 0;
    int64_t i = 0;
    for (; i + LANES <= width; i += LANES)
        for (int j = 0; j < LANES; j++)
            parts[j] += b ? (a[i + j] - shift) * (b[i + j] - shift) : a[i + j];
    for (; i < width; i++) total += b ? (a[i] - shift) * (b[i] - shift) : a[i];
    for (int j = 0; j < LANES; j++) total += parts[j];
    return total;
}

void norm_forward(float *y, float *mean, float *rstd, const float *x, const float *gamma,
                  const float *beta, int64_t rows, int64_t width) {
    for (int64_t row = 0; row < rows; row++, x += width, y += width) {
        float m = row_sum(x, 0, 0, width) / width;
        float r = 1 / sqrtf(row_sum(x, x, m, width) / width + 1e-5f);
        for (int64_t i = 0; i < width; i++) y[i] = (x[i] - m) * r * gamma[i] + beta[i];
        mean[row] = m, rstd[row] = r;
    }
}

/* dgamma and dbeta start at zero. */
void norm_backward(float *dx, float *dgamma, float *dbeta, const float *dy, const float *x,
                   const float *gamma, const float *mean, const float *rstd, int64_t rows,
                   int64_t width) {
    for (int64_t row = 0; row < rows; row++, x += width, dy += width, dx += width) {
        float m = mean[row], r = rstd[row], g_mean = 0, g_xhat_mean = 0;
        for (int64_t i = 0; i < width; i++) {
            float xhat = (x[i] - m) * r, g = dy[i] * gamma[i];
            g_mean += g, g_xhat_mean += g * xhat;
            dgamma[i] += dy[i] * xhat, dbeta[i] += dy[i];
        }
        g_mean /= width, g_xhat_mean /= width;
        for (int64_t i = 0; i < width; i++)
            dx[i] = r * (dy[i] * gamma[i] - g_mean - (x[i] - m) * r * g_xhat_mean);
    }
}
