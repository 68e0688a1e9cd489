/* Gathering, merging, encoding and hashing rows. The twins are in rows.py. */

#if BITS == 32
void KERNEL(gather_rows)(const char *table, const index_t *ids, char *gathered, int64_t table_rows,
                         int64_t width, int64_t count) {
    /* The processor's own prefetcher takes over once it has seen the start of a long row. */
    int64_t prefetched = width < 8 * CACHE_LINE ? width : 8 * CACHE_LINE;
    int64_t lead = width <= 4 * CACHE_LINE ? SHORT_ROWS_AHEAD : ROWS_AHEAD;
    EACH(row, count) {
        if (row + lead < count) {
            const char *ahead = table + ids[row + lead] * width;
            for (int64_t at = 0; at < prefetched; at += CACHE_LINE) __builtin_prefetch(ahead + at);
        }
        memcpy(gathered + row * width, table + ids[row] * width, width);
    }
}

void KERNEL(scatter_rows)(char *table, const index_t *ids, const char *rows, int64_t table_rows,
                          int64_t width, int64_t count) {
    EACH(row, count) memcpy(table + ids[row] * width, rows + row * width, width);
}
#endif

void REAL_KERNEL(gather_columns)(const real *table, const index_t *ids, const index_t *starts,
                                 real *joined, int64_t table_rows, int64_t width, int64_t inputs,
                                 int64_t count, int64_t columns) {
    EACH(row, count) EACH(input, inputs) {
        if (starts[input] + width > columns) continue;
        const index_t *id = ids + input * count + row;
        if (row + 1 < count) __builtin_prefetch(table + id[1] * width);
        copy_to(joined + row * columns + starts[input], table + *id * width, width);
    }
}

void REAL_KERNEL(add_columns)(real *table, uint8_t *is_used, const index_t *ids,
                              const index_t *starts, const real *joined, int64_t table_rows,
                              int64_t width, int64_t inputs, int64_t count, int64_t columns) {
    EACH(row, count) EACH(input, inputs) {
        if (starts[input] + width > columns) continue;
        const index_t *id = ids + input * count + row;
        if (row + 1 < count) __builtin_prefetch(table + id[1] * width);
        add_to(table + *id * width, joined + row * columns + starts[input], width);
        is_used[*id] = 1;
    }
}

void REAL_KERNEL(sum_bags)(const real *table, const index_t *ids, const uint8_t *counted,
                           real *sums, int64_t table_rows, int64_t width, int64_t bags,
                           int64_t length) {
    clear(sums, bags * width);
    EACH(bag, bags) {
        for (int64_t at = bag * length; at < (bag + 1) * length; at++) {
            if (at + ROWS_AHEAD < bags * length) {
                __builtin_prefetch(table + ids[at + ROWS_AHEAD] * width);
            }
            if (counted[at]) add_to(sums + bag * width, table + ids[at] * width, width);
        }
    }
}

void REAL_KERNEL(spread_bags)(real *table, const index_t *ids, const index_t *owners,
                              const real *rows, int64_t table_rows, int64_t width, int64_t count,
                              int64_t bags) {
    EACH(i, count) add_to(table + ids[i] * width, rows + owners[i] * width, width);
}

void REAL_KERNEL(add_rows)(real *table, const index_t *ids, const real *rows, int64_t table_rows,
                           int64_t width, int64_t count) {
    EACH(row, count) add_to(table + ids[row] * width, rows + row * width, width);
}

enum { DIGIT_BITS = 9, DIGITS = 1 << DIGIT_BITS };

/* Sorts by the bits from `shift` up to `bits`, equal ones as they came. Returns where they are. */
static bits64 *radix_sort(bits64 *values, bits64 *next, int64_t count, int shift, int bits) {
    for (; shift < bits; shift += DIGIT_BITS) {
        int64_t starts[DIGITS + 1] = {0};
        EACH(i, count) starts[(values[i] >> shift & (DIGITS - 1)) + 1]++;
        EACH(digit, DIGITS) starts[digit + 1] += starts[digit];
        EACH(i, count) next[starts[values[i] >> shift & (DIGITS - 1)]++] = values[i];
        bits64 *sorted = next;
        next = values;
        values = sorted;
    }
    return values;
}

INLINE int bit_length(uint64_t x) { return x ? 64 - __builtin_clzll(x) : 0; }

/* The positions of `ids` in rising order, equal ones as they came.
 *
 * A position rides in the low bits of its id, so that a pass reads its memory in order. An id that
 * leaves no room for that is sorted in parts, the lowest first.
 */
static const index_t *stable_order(const index_t *ids, index_t *scratch, int64_t count) {
    int64_t least = INT64_MAX, most = INT64_MIN;
    bits64 *order = (bits64 *)scratch, *other = order + count;
    EACH(i, count) {
        least = ids[i] < least ? ids[i] : least;
        most = ids[i] > most ? ids[i] : most;
        order[i] = i;
    }
    uint64_t base = least;
    int low = bit_length(count), bits = count ? bit_length(most - base) : 0;
    for (int done = 0; done < bits; done += 64 - low) {
        EACH(i, count) order[i] |= (ids[order[i]] - base) >> done << low;
        int top = low + bits - done < 64 ? low + bits - done : 64;
        bits64 *sorted = radix_sort(order, other, count, low, top);
        if (sorted != order) other = order, order = sorted;
        EACH(i, count) order[i] &= ((uint64_t)1 << low) - 1;
    }
    return (const index_t *)order;
}

#if BITS == 32
int64_t KERNEL(find_distinct)(const index_t *ids, index_t *distinct, index_t *places,
                              index_t *scratch, int64_t count) {
    const index_t *order = stable_order(ids, scratch, count);
    int64_t found = 0;
    EACH(i, count) {
        found += !i || ids[order[i]] != ids[order[i - 1]];
        distinct[found - 1] = ids[order[i]];
        places[order[i]] = found - 1;
    }
    return found;
}
#endif

int64_t REAL_KERNEL(sum_by_id)(const index_t *ids, const real *rows, index_t *distinct, real *sums,
                               index_t *scratch, int64_t count, int64_t width) {
    const index_t *order = stable_order(ids, scratch, count);
    int64_t found = 0;
    EACH(i, count) {
        const real *row = rows + order[i] * width;
        if (found && distinct[found - 1] == ids[order[i]]) {
            add_to(sums + (found - 1) * width, row, width);
        } else {
            memcpy(sums + found * width, row, width * sizeof(real));
            distinct[found++] = ids[order[i]];
        }
    }
    return found;
}

void REAL_KERNEL(fill_bins)(const real *places, const index_t *last_bins, const real *middles,
                            const real *gains, real *fullness, int64_t rows, int64_t columns,
                            int64_t bins) {
    EACH(row, rows) {
        int64_t first = 0;
        EACH(column, columns) {
            real place = places[row * columns + column];
            int64_t stop = last_bins[column] + 1;
            VECTORIZED for (int64_t i = first; i < stop; i++) {
                fullness[i] = at_most(at_least(place - middles[i], -0.5), 0.5) * gains[i];
            }
            first = stop;
        }
        fullness += bins;
    }
}

void REAL_KERNEL(hash_rows)(const real *table, const bits64 *factors, bits64 *hashes, int64_t rows,
                            int64_t width) {
    EACH(row, rows) {
        uint64_t total = 0;
        EACH(i, width) {
            real value = table[row * width + i] + 0; /* turns -0.0 into 0.0 */
#if BITS == 32
            uint32_t bits = bits_of(value);
#else
            uint64_t bits;
            memcpy(&bits, &value, sizeof bits);
            bits ^= bits >> 32;
#endif
            total += (bits ^ (bits >> 16)) * factors[i];
        }
        hashes[row] = total;
    }
}
