/* Gathering, merging, encoding and hashing rows. The twins are in rows.py. */

/* Rows far apart in memory are each a cache miss, which need not wait for the one before. */
enum { ROWS_AHEAD = 4 };

#if BITS == 32
void KERNEL(gather_rows)(const char *table, const index_t *ids, char *gathered, int64_t table_rows,
                         int64_t width, int64_t count) {
    /* The processor's own prefetcher takes over once it has seen the start of a long row. */
    int64_t prefetched = width < 8 * CACHE_LINE ? width : 8 * CACHE_LINE;
    EACH(row, count) {
        if (row + ROWS_AHEAD < count) {
            const char *ahead = table + ids[row + ROWS_AHEAD] * width;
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

/* The positions of `ids` in rising order, equal ones as they came: a radix sort, byte by byte. */
static const index_t *stable_order(const index_t *ids, index_t *scratch, int64_t count) {
    int64_t least = INT64_MAX, most = INT64_MIN;
    index_t *order = scratch, *next = scratch + count;
    EACH(i, count) {
        least = ids[i] < least ? ids[i] : least;
        most = ids[i] > most ? ids[i] : most;
        order[i] = i;
    }
    uint64_t base = least, range = (uint64_t)most - base;
    for (int shift = 0; shift < 64 && range >> shift; shift += 8) {
        int64_t starts[257] = {0};
        EACH(i, count) starts[((ids[i] - base) >> shift & 255) + 1]++;
        EACH(digit, 256) starts[digit + 1] += starts[digit];
        EACH(i, count) next[starts[(ids[order[i]] - base) >> shift & 255]++] = order[i];
        index_t *sorted = next;
        next = order;
        order = sorted;
    }
    return order;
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
