"""The operator. A call goes one way: shapes and dtypes, plan, partials, sum over ranks."""
