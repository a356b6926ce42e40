/* The distance from each point to the nearest of some triangles, times a scale. */
#include <math.h>
#include <stdint.h>

static double dot(const double *a, const double *b) {
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
}

/* From the point of the triangle that has these weights on its corners, to p. */
static double offset(const double *p, const double *corners, const double *weights, double *gap) {
    for (int k = 0; k < 3; k++) {
        gap[k] = p[k];
        for (int c = 0; c < 3; c++) gap[k] -= weights[c] * corners[3 * c + k];
    }
    return sqrt(dot(gap, gap));
}

/* The nearest point is on one of the three edges, or it is the foot of p inside them. */
static double nearest(const double *p, const double *corners, double *weights) {
    double edges[3][3], from[3][3], tried[4][3] = {{0}}, gap[3], best = INFINITY;
    for (int c = 0; c < 3; c++) {
        for (int k = 0; k < 3; k++) {
            edges[c][k] = corners[3 * ((c + 1) % 3) + k] - corners[3 * c + k];
            from[c][k] = p[k] - corners[3 * c + k];
        }
        double along = fmin(1, fmax(0, dot(from[c], edges[c]) / dot(edges[c], edges[c])));
        tried[c][c] = 1 - along;
        tried[c][(c + 1) % 3] = along;
    }
    double uu = dot(edges[0], edges[0]), vv = dot(edges[2], edges[2]);
    double uv = -dot(edges[0], edges[2]), pu = dot(from[0], edges[0]), pv = -dot(from[0], edges[2]);
    tried[3][1] = (pu * vv - pv * uv) / (uu * vv - uv * uv);
    tried[3][2] = (pv * uu - pu * uv) / (uu * vv - uv * uv);
    tried[3][0] = 1 - tried[3][1] - tried[3][2];
    for (int t = 0; t < 4; t++) {
        double distance = offset(p, corners, tried[t], gap);
        if (fmin(tried[t][0], fmin(tried[t][1], tried[t][2])) >= 0 && distance < best) {
            best = distance;
            for (int c = 0; c < 3; c++) weights[c] = tried[t][c];
        }
    }
    return best;
}

void forward(int64_t count, int64_t faces, double scale, const double *points,
             const double *triangles, double *distances, int64_t *indices) {
    double weights[3];
    for (int64_t i = 0; i < count; i++) {
        distances[i] = INFINITY;
        for (int64_t f = 0; f < faces; f++) {
            double distance = scale * nearest(points + 3 * i, triangles + 9 * f, weights);
            if (distance < distances[i]) distances[i] = distance, indices[i] = f;
        }
    }
}

/* Adds to both gradients. */
void backward(int64_t count, double scale, const double *grad, const double *points,
              const double *triangles, const int64_t *indices, double *of_points,
              double *of_triangles) {
    double weights[3], gap[3];
    for (int64_t i = 0; i < count; i++) {
        const double *corners = triangles + 9 * indices[i];
        nearest(points + 3 * i, corners, weights);
        double factor = scale * grad[i] / offset(points + 3 * i, corners, weights, gap);
        for (int k = 0; k < 3; k++) {
            of_points[3 * i + k] += factor * gap[k];
            for (int c = 0; c < 3; c++)
                of_triangles[9 * indices[i] + 3 * c + k] -= factor * gap[k] * weights[c];
        }
    }
}
