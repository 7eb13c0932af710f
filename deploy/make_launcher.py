"""Write the script that `sendmail` links to. Usage: PYTHON make_launcher.py SCRIPT MODULE [FOLDER ...]

sendmail runs once for each mail. pip's own script would spend most of that time on site and on imports, and even
reading the program's byte code takes 7 ms. So this one holds a copy of the section that hands mail to the daemon, and
loads MODULE, which is mailqueued.py, only if that was not enough. The libraries are beside it, or in the FOLDERs.
"""

import sys
from pathlib import Path

BEGIN, END = "# deploy/make_launcher.py copies from here\n", "# up to here.\n"


def main(script: str, module: str, *folders: str) -> None:
    shortcut = Path(module).read_text().partition(BEGIN)[2].partition(END)[0]
    path = [str(Path(module).parent), *folders]
    rest = f"import sys\nsys.path += {path!r}\nfrom mailqueued import main\nsys.exit(main())\n"
    Path(script).write_text(f"#!{sys.executable} -IS\n{shortcut}{rest}")
    Path(script).chmod(0o755)


if __name__ == "__main__":
    main(*sys.argv[1:])
