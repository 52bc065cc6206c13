from support import op_table


def test_the_op_table_is_what_the_code_gives():
    assert op_table.PAGE.read_text() == op_table.page(), "the page says how to regenerate it"
