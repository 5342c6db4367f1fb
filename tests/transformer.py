"""A Llama-style language model as a user would write it: plain JAX, stacked or listed layers."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax


@dataclasses.dataclass(frozen=True)
class Transformer:
    vocabulary: int
    width: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    stacked: bool = True
    remat: bool = False
    tied: bool = True
    stored: str = "float32"  # The parameters' dtype.
    products: str = "float32"  # That of the products and activations.
    casts_first: bool = (
        False  # Whether the whole tree is cast at the top, or each weight when used.
    )

    def shapes(self):
        d, e, kv = self.width, self.hidden, self.width // self.heads * self.kv_heads
        layer = {"norm_1": (d,), "q": (d, d), "k": (d, kv), "v": (d, kv), "o": (d, d)}
        layer |= {"norm_2": (d,), "gate": (d, e), "up": (d, e), "down": (e, d)}
        if self.stacked:
            layers = {name: (self.layers, *shape) for name, shape in layer.items()}
        else:
            layers = [layer] * self.layers
        tree = {"embed": (self.vocabulary, d), "layers": layers, "norm": (d,)}
        tree |= {} if self.tied else {"head": tree["embed"]}
        return jax.tree.map(
            lambda shape: jax.ShapeDtypeStruct(shape, self.stored),
            tree,
            is_leaf=lambda x: isinstance(x, tuple),
        )

    def random(self, seed=0):
        rng = np.random.default_rng(seed)

        def leaf(path, x):
            is_norm = "norm" in jax.tree_util.keystr(path)
            values = np.ones(x.shape) if is_norm else 0.02 * rng.standard_normal(x.shape)
            return jnp.asarray(values, self.stored)

        return jax.tree.map_with_path(leaf, self.shapes())

    def features(self, params, tokens):
        def layer(x, w):
            def heads(y):
                return y.reshape(*y.shape[:2], -1, self.width // self.heads)

            w = optax.tree.cast(w, self.products)
            y = _norm(x, w["norm_1"])
            q, k, v = (heads(y @ w[name]) for name in "qkv")
            k, v = (jnp.repeat(z, self.heads // self.kv_heads, 2) for z in (k, v))
            scores = jnp.einsum("bthc,bshc->bhts", q, k) / q.shape[-1] ** 0.5
            causal = np.tri(x.shape[1], dtype=bool)[None, None]
            weights = jax.nn.softmax(jnp.where(causal, scores.astype(float), -1e30)).astype(x.dtype)
            x += jnp.einsum("bhts,bshc->bthc", weights, v).reshape(x.shape) @ w["o"]
            y = _norm(x, w["norm_2"])
            return x + (jax.nn.silu(y @ w["gate"]) * (y @ w["up"])) @ w["down"], None

        layer = jax.checkpoint(layer) if self.remat else layer
        # On an explicit mesh, a gather must be told how its result is divided.
        spec = jax.typeof(tokens).sharding.spec
        x = params["embed"].at[tokens].get(out_sharding=spec if any(spec) else None)
        x = x.astype(self.products)
        if self.stacked:
            x, _ = jax.lax.scan(layer, x, params["layers"])
        else:
            for w in params["layers"]:
                x, _ = layer(x, w)
        return _norm(x, params["norm"])

    def loss(self, params, tokens):
        params = optax.tree.cast(params, self.products) if self.casts_first else params
        head = params["embed" if self.tied else "head"].astype(self.products)
        logits = (self.features(params, tokens[:, :-1]) @ head.T).astype(float)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def _norm(x, scale):
    wide = x.astype(float)
    wide *= jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6)
    return (wide * scale[None, None]).astype(x.dtype)


SMOLLM2 = Transformer(49152, 576, 1536, 30, 9, 3, remat=True)
# Eight layers of a Llama of 7B parameters, as people train it on a GPU.
WIDE = Transformer(32000, 4096, 11008, 8, 32, 32, remat=True, products="bfloat16")
LLAMA_8B = Transformer(
    128256, 4096, 14336, 32, 32, 8, remat=True, tied=False, stored="bfloat16", products="bfloat16"
)
