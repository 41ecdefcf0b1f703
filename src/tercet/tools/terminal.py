"""What a terminal would be left showing of a command's output: no colours, and a progress bar's last state."""

import re

MAX_LINES_UP = 200
MAX_REDRAWN_CHARACTERS = 4096
"""A longer line is data and no progress bar, and is not drawn over."""
_has_controls = re.compile(r"[\r\x08\x1b]").search
_TOKEN = re.compile(
    r"\x1b\[(?P<count>[0-9]{0,6})[0-?]*+[ -/]*+(?P<command>[@-~])"
    r"|\x1b[]PX^_][^\x07\x1b\n]*+(?:\x07|\x1b\\)?|\x1b[ -/]*+[0-~]?|[\r\x08\n]|(?P<text>[^\r\x08\x1b\n]++)"
)


def as_shown(output: str) -> str:
    if not _has_controls(output):
        return output
    lines, row, column = [""], 0, 0
    for token in _TOKEN.finditer(output):
        line, command, count = lines[row], token["command"] or "", int(token["count"] or 0)
        if text := token["text"]:
            if len(line) > MAX_REDRAWN_CHARACTERS:
                lines.insert(row := row + 1, "")
                line, column = "", 0
            lines[row], column = line[:column].ljust(column) + text + line[column + len(text) :], column + len(text)
        elif token[0] == "\n":
            row, column = row + 1, 0
            lines += [""] * (row == len(lines))
        elif token[0] == "\r":
            column = 0
        elif token[0] == "\x08" or command == "D":
            column = max(column - (count or 1), 0)
        elif command == "G":
            column = min(max(count - 1, 0), MAX_LINES_UP)
        elif command == "K":
            lines[row] = (line[:column], " " * column + line[column:], "")[min(count, 2)]
        elif command in ("A", "F"):
            row, column = max(row - (count or 1), len(lines) - MAX_LINES_UP, 0), column * (command == "A")
        elif command in ("B", "E"):
            row, column = min(row + (count or 1), len(lines) - 1), column * (command == "B")
        elif command == "J" and not count:
            lines[row:] = [line[:column]]
    return "\n".join(lines)
