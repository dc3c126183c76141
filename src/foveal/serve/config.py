"""The settings of `foveal serve`. `--help` imports this."""

from dataclasses import dataclass

from foveal.base.settings import Setting, Settings, setting
from foveal.predict.options import ObjectOptions, OutlineOptions

PORT = 8000
TOKEN_VARIABLE = "FOVEAL_TOKEN"
MOST_CONNECTIONS = 900
"""A process may usually have 1,024 files open."""


@dataclass(frozen=True, kw_only=True)
class ServeConfig(Settings):
    host: str = setting("127.0.0.1", "The address to listen on. Any but loopback needs the token.")
    port: int = setting(PORT, "0 takes any free one.", at_least=0, at_most=65535)
    token: str | None = setting(None, f"The secret that clients must bring [${TOKEN_VARIABLE}; made up off loopback].")
    max_megabytes: float = setting(32.0, "The largest body of a request.", at_least=0.001, at_most=2000)
    max_megapixels: float = setting(50.0, "The largest image.", at_least=0.001, at_most=170)
    queue: int = setting(64, "How many requests may wait. More get 503.", at_least=1, at_most=512)
    upload_seconds: float = setting(60.0, "How long a request's body may take to arrive.", above=0, at_most=86_400)
    workers: int | None = setting(
        None,
        "How many predictions run at once. One uses all cores, and several use one each [by the model's speed].",
        at_least=1,
        at_most=64,
    )

    @property
    def most_bytes(self) -> int:
        return round(self.max_megabytes * 10**6)

    @property
    def most_pixels(self) -> int:
        return round(self.max_megapixels * 10**6)


def served_options() -> dict[str, Setting]:
    """The options of predictors that a server takes, as flags and in a request's query."""
    declared = ObjectOptions.declared() | OutlineOptions.declared()
    return {name: declared[name] for name in ("min_score", "scale", "detail", "beam")}
