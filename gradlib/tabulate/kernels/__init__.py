"""The kernels behind the primitives. Every backend offers these functions:

    contract(row, offset, gate, table, weights, *, orders)  -> [N, C, M]
    expand(row, offset, gate, table, y, *, orders)          -> one [N, K, C] for each order
    deposit(row, offset, gate, y, weights, *, orders, rows, terms) -> [rows, T, M]

It may offer these too, which otherwise come from `composed`:

    spread(row, offset, table, y, weights, *, orders)                            -> [N, K, M]
    push(row, offset, gate, table, weights, weights_dot, offset_dot, *, orders)  -> [N, C, M]
    pull(row, offset, gate, table, weights, y, *, orders)                        -> [N, K, C] and [N, K]

`row` (int32, always in range) and `offset` are `[N, K]`. `gate` is a `Gate` or None, `table` is `[rows, T, M]`, `y`
is `[N, C, M]`, and `weights` holds one `[N, K, C]` for each of `orders`, which are distinct and below T. For
`push` and `pull` it is one array, and `orders` are its order and the next. No axis is empty. A lookup arrives as K = 1.
A NaN offset must give NaN at every order, and an offset whose highest power overflows must not, if its row is a
straight line.
"""
