"""A planted fault for tests of the GPU kernel check."""


def off_by_a_tenth(function):
    def wrong(*arguments, **options):
        result = function(*arguments, **options)
        return (*result[:-1], result[-1] * 1.1) if isinstance(result, tuple) else result * 1.1

    return wrong
