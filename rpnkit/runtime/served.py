"""The spec of a model behind a server, which also says what that server takes."""

from pydantic import Field

from rpnkit.spec import ModelSpec


class ServedSpec(ModelSpec):
    """The limit is the server's and not the model's, so it is neither stored nor compared."""

    max_batch: int = Field(ge=1, exclude=True)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModelSpec) and self.to_dict() == other.to_dict()

    def replace(self, **changes: object) -> "ServedSpec":
        return super().replace(**{"max_batch": self.max_batch, **changes})
