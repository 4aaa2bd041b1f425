"""An extension for the API reference, which lists a function's shared options as `help()` does.

The reference is built from the source text, where these options appear only as `**options: Unpack[...]`.
"""

import inspect

import griffe


class ExpandOptions(griffe.Extension):
    def on_function(self, *, func, **_):
        if not any(decorator.callable_path.endswith(".with_options") for decorator in func.decorators):
            return
        function = griffe.dynamic_import(func.path)
        group = func.modules_collection[func.parameters["options"].annotation.slice.canonical_path]
        del func.parameters["options"]
        for name, parameter in inspect.signature(function).parameters.items():
            if name not in func.parameters:
                python_type = group.all_members[name].annotation.slice.elements[0]
                kind, default = griffe.ParameterKind.keyword_only, repr(parameter.default)
                func.parameters.add(griffe.Parameter(name, annotation=python_type, kind=kind, default=default))
        func.docstring.value = function.__doc__
