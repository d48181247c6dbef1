"""How a request to the API server fails."""

from http import HTTPStatus


class ClusterError(Exception):
    """The API server is away, or has refused."""

    def __init__(self, message: str, status: int | None = None, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status, self.retry_after = status, retry_after

    @property
    def is_conflict(self) -> bool:
        """Whether someone else has changed the object since it was read."""
        return self.status == HTTPStatus.CONFLICT

    @property
    def is_not_found(self) -> bool:
        """Whether there is no such object."""
        return self.status == HTTPStatus.NOT_FOUND

    @property
    def is_overload(self) -> bool:
        """Whether the server has asked to be left alone for a while."""
        return self.status == HTTPStatus.TOO_MANY_REQUESTS or self.retry_after > 0
