"""Commands as Ray jobs."""

import asyncio
import logging
import os
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from importlib.util import find_spec
from typing import Any

from contour_rl.cluster.connect import SHIPPED, TOKEN_HELP, pack_code
from contour_rl.cluster.offline import QUIET
from contour_rl.data.errors import UserError
from contour_rl.data.folders import write_whole
from contour_rl.data.scratch import Scratch

STOP_SECONDS = 600
"""A stopped job has this long to end its step and save. Ray's own default is 3."""


class Jobs:
    def __init__(self, address: str) -> None:
        if not find_spec("aiohttp"):
            raise UserError("Ray's job client is missing: install contour-rl with its cluster extra")
        os.environ.update(QUIET)
        for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):  # Ray would obey these over the address given.
            os.environ.pop(name, None)
        from ray.job_submission import JobSubmissionClient

        logging.disable(logging.INFO)  # Ray's client reports each upload.
        self.address = (address if "://" in address else f"http://{address}").rstrip("/")
        with self._asking():
            self._client = JobSubmissionClient(self.address)

    def submit(self, arguments: Sequence[str], files: Mapping[str, str], runtime_env: Mapping[str, Any]) -> str:
        """Run `contour-rl` in a folder that holds `files`, on this very code. Gives the job's id."""
        if "working_dir" in runtime_env:
            raise UserError("the runtime_env can't have a working_dir, which holds the job's config: use py_modules")
        with closing(Scratch()) as scratch, self._asking():
            (folder := scratch.path / "job").mkdir()
            for name, text in files.items():
                write_whole(folder / name, text.encode())
            variables = {**QUIET, SHIPPED: "1", "RAY_JOB_STOP_WAIT_TIME_S": str(STOP_SECONDS)}
            ours = {
                "py_modules": [pack_code(scratch.path), *runtime_env.get("py_modules", [])],
                "env_vars": variables | runtime_env.get("env_vars", {}),
                **({"working_dir": str(folder)} if files else {}),
            }
            python = shlex.split(runtime_env.get("py_executable", "python"))
            command = shlex.join(["exec", *python, "-m", "contour_rl.scripts.cli", *arguments])
            return self._client.submit_job(entrypoint=command, runtime_env={**runtime_env, **ours})

    def follow(self, job: str) -> None:
        """Print the job's log to its end. A job that failed is an error."""

        async def tail() -> None:
            async for text in self._client.tail_job_logs(job):
                sys.stdout.write(text)
                sys.stdout.flush()

        with self._asking():
            self._client.get_job_info(job)
            try:
                asyncio.run(tail())
            except RuntimeError:
                raise UserError(
                    f"the connection to {self.address} broke. If the head is up, go on with --follow {job}. "
                    "If not, the job ended with it, and the same command resumes the run on another cluster"
                ) from None
            info = self._client.get_job_info(job)
        if info.status not in ("SUCCEEDED", "STOPPED"):
            raise UserError(f"the job {job} is {info.status}: {(info.message or '').partition(', last available')[0]}")

    def stop(self, job: str) -> bool:
        """Whether it was running."""
        with self._asking():
            return self._client.stop_job(job)

    @contextmanager
    def _asking(self) -> Iterator[None]:
        from aiohttp import ClientError
        from ray.exceptions import AuthenticationError

        try:
            yield
        except AuthenticationError:
            raise UserError(f"{self.address} wants another token: {TOKEN_HELP}") from None
        except (OSError, ClientError) as error:
            raise UserError(f"Ray's job server at {self.address} does not answer: {error}") from None
        except (RuntimeError, ValueError, TypeError) as error:
            raise UserError(f"{self.address}: {str(error).strip().splitlines()[-1]}") from None
