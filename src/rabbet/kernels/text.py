"""The loop IR as text, for people. Back ends have printers of their own."""

from collections.abc import Iterator

from rabbet.kernels.ir import Block, For, Function, If, Reg, Repeat, Variable


def format_function(function: Function) -> str:
    names: dict[Reg | Variable, str] = {}

    def name(x: Reg | Variable) -> str:
        if isinstance(x, Reg) and x.number is not None:
            return str(x.number)
        return names.setdefault(x, f"{'%' if isinstance(x, Reg) else '$'}{len(names)}")

    def declared(x: Reg) -> str:
        return f"{name(x)}: {x.dtype or 'pointer'}{f'×{x.lanes}' * (x.lanes > 1)}"

    def lines(block: Block) -> Iterator[str]:
        for statement in block.statements:
            if isinstance(statement, For):
                bounds = ", ".join(map(name, statement[1:4]))
                yield from under(
                    f"for {name(statement.counter)} in range({bounds})", statement.body
                )
            elif isinstance(statement, Repeat):
                yield from under("repeat", statement.body)
            elif isinstance(statement, If):
                yield from under(f"if {name(statement.condition)}", statement.then)
                if statement.otherwise.statements:
                    yield from under("else", statement.otherwise)
            else:
                code, result, operands, attribute = statement
                shown = name(attribute) if isinstance(attribute, Variable) else attribute
                note = f"[{getattr(shown, 'name', shown)}]" if attribute else ""
                call = f"{code}{note}({', '.join(map(name, operands))})"
                yield call if result is None else f"{declared(result)} = {call}"

    def under(head: str, block: Block) -> Iterator[str]:
        yield f"{head}:"
        yield from (f"  {line}" for line in lines(block))

    parameters = ", ".join(map(declared, function.parameters))
    return "\n".join(under(f"{function.name}({parameters})", function.body))
