// Looking up rows of a table, and adding their gradients back without atomics.
#pragma once

#include "backend/cuda/include/common.cuh"

// A thread for each element of `out`, then one that looks for ids out of range.
struct Gather {
    Numbers table;
    Span ids, out, flag;
    u64 first, end, words, width, count;

    template <class T> FN void run(u64 thread) const {
        if (thread < count * width) {
            u64 id = ids.at<u32>(thread / width);
            if (first <= id && id < end) put<T>(out, thread, table.read((id - first) * width + thread % width));
            else if (id >= words) put<T>(out, thread, 0);
            return;
        }
        bool bad = false;
        for (u64 row = 0; row < count; row++) bad |= ids.at<u32>(row) >= words;
        if (bad) flag.at<double>(0) = 1;
    }
};
ENTRY(Gather, typed)

struct Link {
    u64 next;    // The next row with the same id, or the number of rows.
    bool leads;  // Whether this is the first row of an id that is to be added.
};

// A thread for each row.
struct LinkRows {
    Span ids, links;
    u64 first, end, count, padding;

    FN void run(u64 row) const {
        u32 id = ids.at<u32>(row);
        Link link = {count, first <= id && id < end && id != padding};
        if (link.leads) {
            // No early exit, so that the loads of many rounds are in flight together.
            for (u64 other = count; other--;) {
                bool same = ids.at<u32>(other) == id;
                link.next = same && other > row ? other : link.next;
                link.leads &= !(same && other < row);
            }
        }
        links.at<Link>(row) = link;
    }
};
ENTRY(LinkRows, untyped)

// A thread for each element of `dy`. Those of an id's first row add up all its rows, in order.
struct Scatter {
    Span dy, ids, links, dtable;
    u64 first, width, count;

    template <class T> FN void run(u64 thread) const {
        u64 leader = thread / width, column = thread % width;
        if (!links.at<Link>(leader).leads) return;
        Total sum = {count > SHORT_SUM};
        for (u64 row = leader; row < count; row = links.at<Link>(row).next) {
            sum.add(get<T>(dy, row * width + column));
        }
        dtable.at<float>((ids.at<u32>(leader) - first) * width + column) += sum.value();
    }
};
ENTRY(Scatter, typed)
