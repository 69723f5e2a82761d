"""Run contour-rl's commands on the simulated CUDA device. A `+` separates commands, which share one process.

python tests/simulate.py train tiny steps=2 out=runs/try cluster.address=none + eval runs/try ...
"""

import sys

from contour_rl.scripts import cli


def split_commands(words: list[str]) -> list[list[str]]:
    commands: list[list[str]] = [[]]
    for word in words:
        if word == "+":
            commands.append([])
        else:
            commands[-1].append(word)
    return commands


def main() -> int:
    import simulation  # It imports torch, which must find any variables that the product sets at its own import.

    simulation.install()
    for command in split_commands(sys.argv[1:]):
        status = cli.main(command)
        if status:
            return status
    return 0


if __name__ == "__main__":
    sys.exit(main())
