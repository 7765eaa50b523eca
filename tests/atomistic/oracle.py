"""A DeePMD model tree evaluated atom by atom in plain NumPy, with every padded slot stored. It shares no code with
the library, and accepts complex positions, so that a complex step gives derivatives to rounding."""

import itertools

import numpy as np

STEP = 1e-30

ACTIVATIONS = {
    "tanh": np.tanh,
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: np.where(x.real > 0, x, 0),
    "relu6": lambda x: np.where(x.real > 6, 6, np.where(x.real > 0, x, 0)),
    "softplus": lambda x: np.log(1 + np.exp(x)),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "none": lambda x: x,
}
ACTIVATIONS |= {"gelu_tf": ACTIVATIONS["gelu"], "linear": ACTIVATIONS["none"]}


def pairs_within(positions, cell, pbc, cutoff):
    """For each atom, nearest first: the atoms and the shifts of all that lie within `cutoff`, by brute force."""
    positions, pbc = np.real(positions), np.broadcast_to(cell is not None if pbc is None else pbc, 3)
    cell = np.where(pbc[:, None], 0 if cell is None else np.real(cell), np.zeros((3, 3)))
    dual = np.linalg.pinv(cell)
    reach = np.where(pbc, np.ceil(cutoff * np.linalg.norm(dual, axis=0) + 0.5), 0).astype(int)
    images = np.array(list(itertools.product(*(range(-r, r + 1) for r in reach))))
    found = []
    for centre in positions:
        shifts = images - np.where(pbc, np.round((positions - centre) @ dual), 0).astype(int)[:, None]
        r = np.linalg.norm(positions[:, None] - centre + shifts @ cell, axis=-1)
        atom, image = np.nonzero((r > 0) & (r <= cutoff))
        order = np.argsort(r[atom, image], kind="stable")
        found.append((atom[order], shifts[atom, image][order]))
    return found


def features(tree, positions, types, cell=None, pbc=None):
    node = tree["model"]["descriptor"]
    return np.hstack([_features(tree, part, positions, types, cell, pbc) for part in node.get("list", [node])])


def atomic_energies(tree, positions, types, cell=None, pbc=None, fparam=None, aparam=None):
    model, fitting = tree["model"], tree["model"]["fitting"]
    values, energies = fitting["@variables"], []
    vacuum = [entry is not None for entry in fitting["atom_ener"]] + [False] * len(model["type_map"])
    for i, (t, d) in enumerate(zip(types, features(tree, positions, types, cell, pbc))):
        extra = []
        if fitting["numb_fparam"]:
            given = fitting["default_fparam"] if fparam is None else fparam
            extra.append((np.array(given) - values["fparam_avg"]) * values["fparam_inv_std"])
        if fitting["numb_aparam"]:
            extra.append((aparam[i] - values["aparam_avg"]) * values["aparam_inv_std"])
        network = fitting["nets"]["networks"][0 if fitting["mixed_types"] else t]
        energy = _apply(network, np.concatenate([d, *extra]))[0]
        if any(vacuum) if fitting["mixed_types"] else vacuum[t]:
            energy -= _apply(network, np.concatenate([0 * d, *extra]))[0]
        energy += values["bias_atom_e"][t, 0] + model["@variables"]["out_bias"][0, t, 0]
        energies.append(0 if t in model["atom_exclude_types"] else energy)
    return np.array(energies)


def slope(tree, positions, types, cell, direction, strain=None, **options):
    """The derivative of the energy as the atoms move along `direction` and everything is strained by `strain`."""
    deform = np.eye(3) + 1j * STEP * (0 if strain is None else strain)
    moved = positions @ deform + 1j * STEP * direction
    return atomic_energies(tree, moved, types, None if cell is None else cell @ deform, **options).sum().imag / STEP


def curvature(tree, positions, types, cell, first, second, **options):
    """The second derivative along two directions, good to about 1e-10."""
    h = 1e-4
    at = [slope(tree, positions + k * h * second, types, cell, first, **options) for k in (-2, -1, 1, 2)]
    return (at[0] - 8 * at[1] + 8 * at[2] - at[3]) / (12 * h)


def _apply(network, x):
    for layer in network["layers"]:
        w, b, idt = (layer["@variables"][key] for key in ("w", "b", "idt"))
        y = ACTIVATIONS[layer["activation_function"].lower()](x @ w + (0 if b is None else b.ravel()))
        y = y * (1 if idt is None else idt)
        if layer["resnet"] and w.shape[1] in (len(w), 2 * len(w)):
            y = y + np.tile(x, w.shape[1] // len(w))
        x = y
    return x


def _listed(pairs, a, b):
    return [a, b] in pairs or [b, a] in pairs


def _features(tree, part, positions, types, cell, pbc):
    tensorflow = tree.get("gradlib", {}).get("rules") == "tensorflow"
    sel, mixed = np.atleast_1d(part["sel"]), "type_embedding" in part
    lattice = np.zeros((3, 3)) if cell is None else np.nan_to_num(cell)
    result = []
    for i, (atoms, shifts) in enumerate(pairs_within(positions, cell, pbc, part["rcut"])):
        candidates = list(zip(atoms, positions[atoms] - positions[i] + shifts @ lattice))
        candidates = candidates if tensorflow else candidates[: sel.sum()]
        candidates = [c for c in candidates if not _listed(tree["model"]["pair_exclude_types"], types[i], types[c[0]])]
        slots = []
        for b, count in enumerate([sel.sum()] if mixed else sel):
            block = [(types[j], d) for j, d in candidates if mixed or types[j] == b][:count]
            slots += block + [(b, None)] * (count - len(block))
        result.append(_describe(part, types[i], slots, len(tree["model"]["type_map"]), tensorflow))
    return np.array(result)


def _environment(part, centre, slots):
    mean, deviation = (part["@variables"][key][centre] for key in ("davg", "dstd"))
    rows, switches = [], []
    for k, (t, d) in enumerate(slots):
        w, raw, keep = 0, np.zeros(4), d is None or not _listed(part["exclude_types"], centre, t)
        if d is not None:
            r = np.sqrt(d @ d)
            u = (r - part["rcut_smth"]) / (part["rcut"] - part["rcut_smth"])
            w = 1 if u.real < 0 else 1 - 10 * u**3 + 15 * u**4 - 6 * u**5
            r = r + part["env_protection"]
            raw = w * np.array([1 / r, *(d / r**2)])
        rows.append(keep * (raw[: mean.shape[1]] - mean[k]) / deviation[k])
        switches.append(keep * w)
    return np.array(rows), np.array(switches)


def _describe(part, centre, slots, type_count, tensorflow):
    kind, n, networks = part["type"], len(slots), part["embeddings"]["networks"]
    kinds = np.array([t for t, _ in slots])
    rows, w = _environment(part, centre, slots)
    s, q = rows[:, :1], rows[:, 1:] @ rows[:, 1:].T

    def invariants(g):
        a = rows.T @ g / n
        return (a.T @ a[:, : part["axis_neuron"]]).ravel()

    if kind in ("se_e2_a", "se_r"):
        keys = kinds if part["type_one_side"] else centre + type_count * kinds
        g = np.choose(keys[:, None], [_apply(network, s) for network in networks])
        if tensorflow:
            g = g * np.array([[not _listed(part["exclude_types"], centre, t)] for t in kinds])
        return invariants(g) if kind == "se_e2_a" else g.sum(0) / (5 * n)
    if kind == "se_e3":
        total = 0
        for a, b in itertools.combinations_with_replacement(np.unique(kinds), 2):
            block = q[kinds == a][:, kinds == b].reshape(-1, 1)
            total = total + (block * _apply(networks[a + type_count * b], block)).mean(0)
        return total

    e = _apply(part["type_embedding"]["embedding"], np.eye(type_count))
    pairs = e[kinds] if part.get("type_one_side") else np.hstack([e[kinds], e[[centre] * n]])
    h = part.get("embeddings_strip", {"networks": [None]})["networks"][0]
    if h is None:
        d = invariants(_apply(networks[0], np.hstack([s, pairs])))
    elif kind == "se_e3_tebd":
        z = _apply(h, np.concatenate(np.broadcast_arrays(e[kinds][:, None], e[kinds][None]), axis=-1))
        z = z * np.outer(w, w)[..., None] if part["smooth"] else z
        d = (q[..., None] * _apply(networks[0], q[..., None]) * (1 + z)).mean((0, 1))
    else:
        z = _apply(h, pairs)
        z = z * w[:, None] if part.get("smooth_type_embedding", True) else z
        d = invariants(_apply(networks[0], s) * (1 + z))
    return np.concatenate([d, e[centre]]) if part["concat_output_tebd"] else d
