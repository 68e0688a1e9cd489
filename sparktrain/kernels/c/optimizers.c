/* Optimizers in one pass. Their twins are the `update` methods of sparktrain.optim.
 *
 * Row i of the gradient is for row rows[i] of the weights and the state. A dense slice is one row.
 * The gradient is left holding the weights of before, by which a step can be undone.
 */

typedef struct {
    real factor; /* of the gradient */
    real decay;  /* of the weights, added to the gradient */
    real rate, eps, shrink;
    real keep[2], take[2]; /* two running averages each become keep * average + take * sample */
} Settings;

INLINE Settings settings_of(const float64 *x) {
    return (Settings){x[0], x[1], x[2], x[3], x[4], {x[5], x[7]}, {x[6], x[8]}};
}

enum { SGD, MOMENTUM, NESTEROV, ADAM, ADAGRAD, RMSPROP, RMSPROP_MOMENTUM, SCHEDULE_FREE };

INLINE real updated(int64_t rule, Settings s, real weight, real grad, real *first, real *second) {
    switch (rule) {
    case SGD:
        return weight - s.rate * grad;
    case MOMENTUM:
    case NESTEROV:
        *first = s.keep[0] * *first + s.take[0] * grad;
        return weight - s.rate * (rule == NESTEROV ? grad + s.keep[0] * *first : *first);
    case ADAM:
        *first = s.keep[0] * *first + s.take[0] * grad;
        *second = s.keep[1] * *second + s.take[1] * (grad * grad);
        return weight * s.shrink - s.rate * (*first / (real_sqrt(*second) + s.eps));
    case SCHEDULE_FREE: {
        *second = s.keep[1] * *second + s.take[1] * (grad * grad);
        real fall = s.rate * (grad / (real_sqrt(*second) + s.eps));
        if (s.shrink != 1) fall += (1 - s.shrink) * weight;
        real ahead = weight + (*first - fall);
        *first = s.keep[0] * *first + s.take[0] * fall;
        return ahead - *first;
    }
    case ADAGRAD:
        *first += grad * grad;
        return weight - s.rate * (grad / (real_sqrt(*first) + s.eps));
    default:
        *first = s.keep[0] * *first + s.take[0] * (grad * grad);
        real direction = grad / (real_sqrt(*first) + s.eps);
        if (rule == RMSPROP_MOMENTUM) direction = *second = s.keep[1] * *second + direction;
        return weight - s.rate * direction;
    }
}

INLINE void prefetch_ends(const real *row, int64_t width) {
    __builtin_prefetch(row);
    __builtin_prefetch(row + width - 1);
}

/* Returns whether it spoiled a weight. */
INLINE int update_span(int64_t rule, int decays, Settings s, real *weights, real *first,
                       real *second, real *gradient, int64_t count) {
    int spoiled = 0;
    _Pragma("omp simd reduction(| : spoiled)") EACH(i, count) {
        real before = weights[i], grad = gradient[i] * s.factor;
        if (decays) grad += s.decay * before;
        real after = updated(rule, s, before, grad, &first[i], &second[i]);
        weights[i] = after;
        gradient[i] = before;
        spoiled |= !(real_abs(after) < INFINITY) & (after != before);
    }
    return spoiled;
}

INLINE int update_rows(int64_t rule, int decays, Settings s, real *weights, real *first,
                       real *second, real *gradient, const index_t *rows, int64_t width,
                       int64_t count) {
    int spoiled = 0;
    int64_t in_pieces = in_pieces_of(width);
    EACH(row, count) {
        if (row + SHORT_ROWS_AHEAD < count) {
            int64_t ahead = rows[row + SHORT_ROWS_AHEAD] * width;
            prefetch_ends(weights + ahead, width);
            prefetch_ends(first + ahead, width);
            prefetch_ends(second + ahead, width);
        }
        int64_t at = rows[row] * width, stop = at + width;
#define SPAN(n) update_span(rule, decays, s, weights + at, first + at, second + at, gradient, n)
        for (int64_t last = at + in_pieces; at < last; at += PIECE, gradient += PIECE) {
            spoiled |= SPAN(PIECE);
        }
        if (at < stop) spoiled |= SPAN(stop - at);
        gradient += stop - at;
    }
    return spoiled;
}

/* Each rule has a loop without decay, since a weight may be infinite on purpose. */
#define ROWS(R, decays) \
    update_rows(R, decays, s, weights, first, second, gradient, rows, width, count)
#define RULE(R) \
    case R:     \
        return !(s.decay ? ROWS(R, 1) : ROWS(R, 0))

/* Returns whether every weight is still finite, or as it was. */
int64_t REAL_KERNEL(update_weights)(int64_t rule, const float64 *settings, real *weights,
                                    real *first, real *second, real *gradient, const index_t *rows,
                                    int64_t table_rows, int64_t width, int64_t count) {
    Settings s = settings_of(settings);
    switch (rule) {
        RULE(SGD);
        RULE(MOMENTUM);
        RULE(NESTEROV);
        RULE(ADAM);
        RULE(ADAGRAD);
        RULE(RMSPROP);
        RULE(RMSPROP_MOMENTUM);
        RULE(SCHEDULE_FREE);
    }
    return 0;
}

/* Adagrad with one sum for each row, of the mean of its squares. It returns as the above does. */
int64_t REAL_KERNEL(update_rowwise_adagrad)(const float64 *settings, real *weights, real *sums,
                                            real *gradient, const index_t *rows, int64_t table_rows,
                                            int64_t width, int64_t count) {
    Settings s = settings_of(settings);
    int spoiled = 0;
    EACH(row, count) {
        if (row + SHORT_ROWS_AHEAD < count) {
            prefetch_ends(weights + rows[row + SHORT_ROWS_AHEAD] * width, width);
            __builtin_prefetch(sums + rows[row + SHORT_ROWS_AHEAD]);
        }
        real *own = weights + rows[row] * width, *grad = gradient + row * width;
        VECTORIZED EACH(i, width) grad[i] *= s.factor;
        if (s.decay) VECTORIZED EACH(i, width) grad[i] += s.decay * own[i];
        real sum = sums[rows[row]] += sum_of(grad, grad, width) / width;
        real root = real_sqrt(sum) + s.eps;
        _Pragma("omp simd reduction(| : spoiled)") EACH(i, width) {
            real before = own[i], after = before - s.rate * (grad[i] / root);
            own[i] = after;
            grad[i] = before;
            spoiled |= !(real_abs(after) < INFINITY) & (after != before);
        }
    }
    return !spoiled;
}
