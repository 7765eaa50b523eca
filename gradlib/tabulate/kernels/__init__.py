"""The kernels behind the three primitives. Every backend offers the same functions:

    contract(row, offset, gate, table, weights, *, orders) -> [N, C, M]
    expand(row, offset, gate, table, y, *, orders)         -> one [N, K, C] for each order
    deposit(row, offset, gate, y, weights, *, orders, rows) -> [rows, 6, M]

`row` (int32, always in range) and `offset` are `[N, K]`. `gate` is `[N, K, M]` or None, `table` is `[rows, 6, M]`, `y`
is `[N, C, M]`, and `weights` holds one `[N, K, C]` for each of `orders`, which are distinct and between 0 and 5. No
axis is empty. A lookup arrives as K = 1. A NaN offset must give NaN at every order, and an offset whose fifth power
overflows must not, if its row is a straight line.
"""
