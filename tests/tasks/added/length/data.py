from bertc.errors import UserError
from bertc.readers.documents import read_documents


def check(task):
    if not training_texts(task):
        raise UserError("`train` holds no text.")


def texts(task, source):
    return read_documents(source)


def training_texts(task):
    return [text for source in task.train for text in read_documents(source)]
