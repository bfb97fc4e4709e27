"""Random scripts that bash may safely run: they call builtins, filters, and `train`."""

import random
import re

START = """\
S1=alpha; S2='two  words'; S3=/data/run.v2/model.tar.gz; S4=
N1=3 N2=16 N3=-7
A1=(a "b c" ''); A2=()
declare -A MAP=([k]=v ["x y"]=z)
"""
LITERALS = [
    *["--flag", "--size=4", "a.b=c", "x", "0.5", "/a/b", "+k.v=1", "a#b", "é", "done", "in", "%"],
    *[r"a\ b", r"\$x", r"\"", r"\\", "'$S1 \"q\"'", "''", '""', r"$'a\tb'", "a\\\nb", "[1,2]"],
    *["{a,b}", "{1..3}", "{x}", "{k:1,l:{2,3}}", '"{a,b}"', r'"a\b\$"', "'a\nb'", "$'it\\'s'"],
]
EDITS = ["#*/", "##*/", "%.*", "%%.*", "/a/X", "//a/X", "// /_", "/#a/Y", "/%z/Y", "^^", "^", ",,"]
EDITS += [":1", ":1:3", ": -2", ":N1-1:2", "//[a-d]", '#"al"', "%?", "//\\//-"]


def with_names(statement, text, number, array):
    names = {"T": text, "N": number, "A": array}
    return re.sub(r"(?<![-\w])[TNA](?![-\w])", lambda name: names[name[0]], statement)


class Generator:
    def __init__(self, seed, extras=()):
        """`extras` are more statements, in which T, N and A stand for variables."""
        self.random, self.loops, self.functions = random.Random(seed), 0, []
        self.extras = extras

    def pick(self, *choices):
        choice = self.random.choice(choices)
        return choice() if callable(choice) else choice

    def some(self, make, most, separator=" "):
        return separator.join(make() for _ in range(self.random.randint(1, most)))

    def text(self):
        return self.pick("S1", "S2", "S3", "S4")

    def number(self):
        return self.pick("N1", "N2", "N3")

    def array(self):
        return self.pick("A1", "A2")

    def sum(self, depth=2):
        if not depth or self.random.random() < 0.25:
            return self.pick(
                self.number, f"${self.number()}", "2", "10", "010", "0x1F", "${#A1[@]}"
            )
        left, right = self.sum(depth - 1), self.sum(depth - 1)
        sign = self.pick(*"+-*<>&|^", "==", "!=", "<=", "&&", "||")
        return self.pick(
            f"{left} {sign} {right}",
            f"({left} {sign} {right})",
            f"({left}) {self.pick('/', '%', '**', '<<', '>>')} 3",
            f"({left} ? {right} : -{self.number()})",
            f"!({left})",
        )

    def expansion(self, depth):
        text, array = self.text(), self.array()
        simple = [f"${{{text}}}", f"${{{self.number()}}}", f"${{#{text}}}", f"$(({self.sum()}))"]
        simple += [f"${{{text}{self.pick(*EDITS)}}}", "${MAP[k]}", "$#", "${1:-none}", "$*", "$@"]
        simple += [f"${{{array}[@]}}", f"${{{array}[*]}}", f"${{{array}[1]}}", f"${{!{array}[@]}}"]
        simple += [f"${{{array}[@]:1:2}}", f"${{{array}[@]/a/b}}", "${@:2}"]
        if not depth or self.random.random() < 0.7:
            return self.pick(*simple)
        inner = self.pick(
            "plain", "two parts", '"q r"', "[0,1]", f"${{{text}}}", f"$(({self.sum(1)}))"
        )
        return self.pick(
            f"${{{self.pick(text, 'NOT_SET')}{self.pick(':-', '-', ':+', '+')}{inner}}}",
            f"${{{text}:={self.pick('plain', 'two parts')}}}",
            f"$(echo x {self.word(depth - 1)})",
            f"$(printf '%s,' {self.word(depth - 1)})",
            f'$(IFS=,; echo "x${{{array}[*]}}")',
            f"`echo x ${text}`",
        )

    def word(self, depth=1):
        def part():
            return self.pick(
                lambda: self.pick(*LITERALS),
                lambda: self.expansion(depth),
                lambda: f'"{self.pick("", "", "a ", "--x=")}{self.expansion(depth)}"',
            )

        return self.some(part, 2, "")

    def words(self):
        return self.some(self.word, 4, self.pick(" ", " \\\n    ", "\t"))

    def condition(self, depth=1):
        text, number = self.text(), self.number()
        comparison = self.pick("-eq", "-ne", "-lt", "-ge")
        tests = [
            f'[ -z "${text}" ]',
            f"[[ -n ${text} ]]",
            f'[ "${text}" = alpha ]',
            "true",
            "false",
        ]
        tests += [f"[ ${number} {comparison} 3 ]", f"(( {self.sum()} ))", '[ -z "$NOT_SET" ]']
        tests += [f"[[ ${text} == *a* || ! ${number} -gt 2 ]]", f"[[ ${text} =~ ^[a-z]+$ ]]"]
        tests += [f'test -n "${number}" -a "x${text}" != x', f'[[ ( "${text}" != "a*" ) ]]']
        if depth and self.random.random() < 0.3:
            return f"{self.condition(0)} {self.pick('&&', '||', '&& !')} {self.condition(0)}"
        return self.pick(*tests)

    def simple(self):
        text, number, array = self.text(), self.number(), self.array()
        if self.extras and self.random.random() < 0.4:
            return f"{{ {with_names(self.pick(*self.extras), text, number, array)}\n}}"
        return self.pick(
            lambda: f"{self.pick('', 'export ')}{text}{self.pick('=', '+=')}{self.word()}",
            lambda: f"{number}=$(( ({self.sum()}) % 1000 ))",
            lambda: f"{array}{self.pick('=', '+=')}(\n  {self.words()}  # it's a comment\n)",
            lambda: f"train {self.words()}{self.pick('', ' 2>&1', ' </dev/null')}",
            lambda: f"{text}=temporary train {self.words()}",
            lambda: f"{self.pick(*self.functions, 'train')} {self.words()}",
            self.pick(f"(( {number}++ ))", f"let {number}+=2", f"{array}+=(new)", "shift"),
            self.pick(f"printf -v {text} '%s-%03d' a 7", "set -- p 'q r'", f"MAP[k]=${text}"),
            self.pick(f'eval "{text}=\\$S1; train $N1"', f'read -r {text} _ <<< "one two"'),
        )

    def block(self, depth):
        return self.some(lambda: self.statement(depth), 3, "\n")

    def statement(self, depth):
        if not depth or self.random.random() < 0.6:
            return self.simple()
        self.loops += 1
        i, first, second = f"i{self.loops}", self.block(depth - 1), self.block(depth - 1)
        jump = f"{self.condition()} && {self.pick('break', 'continue')}"
        return self.pick(
            f"if {self.condition()}; then\n{first}\nfi",
            f"if {self.condition()}\nthen\n{first}\n"
            f"elif {self.condition()}; then :\nelse {second}\nfi",
            f'case "${self.text()}" in\n a*|"") {first};;\n (/*) :;&\n *)\n{second}\n;;\nesac',
            f"for {i} in a 'b c' {{1..2}}; do\n{jump}\ntrain ${i}\n{self.simple()}\ndone",
            f"for (({i} = 0; {i} < 2; {i}++)); do\n{jump}\n{first}\ndone",
            f"{i}=0\nwhile [ ${i} -lt 2 ]; do {i}=$(({i} + 1))\n{jump}\n{first}\ndone",
            f"{self.condition()} && {self.simple()}",
            f"{self.condition()} || {{ {first}\n}}",
            f"( {first}\n)",
            f": <<'END'\nit's ) not code\nEND\n{first}",
        )

    def script(self):
        lines = [START]
        for name in ("first", "second"):
            head = self.pick(f"{name}() {{", f"function {name} {{", f"function {name}()\n{{")
            body = f'local S1="$1"\n{self.condition()} && return\n{self.block(1)}'
            lines.append(f"{head}\n{body}\n}}")
            self.functions.append(name)
        lines += [self.block(2) for _ in range(3)]
        return "\n".join(
            [*lines, 'train "$S1" "$S2" "$S3" "$S4" $N1 $N2 $N3 "${A1[@]}" "${A2[@]}"\n']
        )


def script(seed, extras=()):
    return Generator(seed, extras).script()
