"""The model that a run starts from, on its way to the workers. Only the driver ever reads the hub or S3."""

from contour_rl.cluster.hosts import Hosts, Worker
from contour_rl.data.errors import UserError
from contour_rl.data.folders import digest
from contour_rl.policy import names


class StartingModel:
    def __init__(self, name: str) -> None:
        self._name, self._folders = name, names.locate(name)
        self._stamps = self._read_stamps()

    def fingerprint(self) -> str:
        return digest(path for folder in self._folders for path in names.files_of(folder))

    def deliver(self, hosts: Hosts, worker: Worker) -> str:
        """The model's name on the worker's node."""
        if self._read_stamps() != self._stamps:
            raise UserError(
                f"{self._name} has changed since the run began, and a new worker would differ from the rest"
            )
        return "+".join(str(hosts.deliver(worker, names.files_of(folder))) for folder in self._folders) or self._name

    def _read_stamps(self) -> list[tuple[int, int]]:
        files = (path.stat() for folder in self._folders for path in names.files_of(folder))
        return [(file.st_size, file.st_mtime_ns) for file in files]
