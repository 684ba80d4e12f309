//! DescribeAcls, CreateAcls and DeleteAcls. There is no authorizer, and tools expect to be told so.

use kafka_protocol::messages::create_acls_response::AclCreationResult;
use kafka_protocol::messages::delete_acls_response::DeleteAclsFilterResult;
use kafka_protocol::messages::{
    CreateAclsRequest, CreateAclsResponse, DeleteAclsRequest, DeleteAclsResponse,
    DescribeAclsRequest, DescribeAclsResponse,
};
use penstock_core::ErrorCode;

use super::{Call, Handler, Step};
use crate::wire::shape::Field::{Each, Struct};
use crate::wire::shape::{Field, INT8, TEXT};

const RULE: &[Field] = &[INT8, TEXT, INT8, TEXT, TEXT, INT8, INT8];
const CODE: i16 = ErrorCode::SecurityDisabled as i16;
const CAUSE: &str = "the broker has no authorizer";

impl Handler for DescribeAclsRequest {
    const SHAPE: &'static [Field] = RULE;

    fn handle(self, call: &mut Call) -> Step {
        call.reply(
            &DescribeAclsResponse::default()
                .with_error_code(CODE)
                .with_error_message(Some(CAUSE.into())),
        )
    }
}

impl Handler for CreateAclsRequest {
    const SHAPE: &'static [Field] = &[Each(&Struct(RULE))];

    fn handle(self, call: &mut Call) -> Step {
        let result = AclCreationResult::default()
            .with_error_code(CODE)
            .with_error_message(Some(CAUSE.into()));
        call.reply(&CreateAclsResponse::default().with_results(vec![result; self.creations.len()]))
    }
}

impl Handler for DeleteAclsRequest {
    const SHAPE: &'static [Field] = &[Each(&Struct(RULE))];

    fn handle(self, call: &mut Call) -> Step {
        let result = DeleteAclsFilterResult::default()
            .with_error_code(CODE)
            .with_error_message(Some(CAUSE.into()));
        call.reply(
            &DeleteAclsResponse::default().with_filter_results(vec![result; self.filters.len()]),
        )
    }
}
