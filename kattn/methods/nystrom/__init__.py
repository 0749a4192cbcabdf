from kattn.methods.nystrom.method import Nystrom as Nystrom
