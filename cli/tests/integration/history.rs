//! `sandkit log`: the list, its filters, deletion and the HTML page.
